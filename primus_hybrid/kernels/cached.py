"""The operations that mix tokens, for rows that go on from a cache."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from primus_hybrid.kernels.attention import ANY_LENGTH
from primus_hybrid.kernels.cache import Continuation
from primus_hybrid.kernels.interface import Kernels
from primus_hybrid.kernels.reference import SCORES_AT_ONCE, ReferenceKernels, widen


def _without_padding(x: Tensor, step: Continuation) -> Tensor:
    """x [B, S, ...] with zeros for the tokens that are not real."""
    return x if step.is_real is None else x * step.is_real.view(*x.shape[:2], *[1] * (x.dim() - 2))


def _masked_attention(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """q [B, S, H, K], keys and values [B, groups, slots, D], visible [B, 1, S, slots]; returns [B, S, H, V].

    The heads of a group become further queries of one head, so its keys are read once and never copied.
    """
    (rows, length, heads, width), groups = q.shape, keys.shape[1]
    queries = q.reshape(rows, length, groups, -1, width).transpose(1, 2).flatten(2, 3)
    if visible is not None and length > 1:
        visible = visible.repeat_interleave(heads // groups, 2)
    # cuDNN would plan anew for each number of keys.
    with contextlib.nullcontext() if q.is_cpu else sdpa_kernel([*ANY_LENGTH, SDPBackend.MATH]):
        out = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    return out.reshape(rows, groups, length, -1).transpose(1, 2).reshape(rows, length, heads, -1)


class CachedKernels:
    """Stands in for a layer's kernels. Its documents are always a `Continuation`."""

    # These two only call the operations below.
    conv_split = ReferenceKernels.conv_split
    kda = Kernels.kda

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def fuses(self, fusion: str) -> bool:
        """The fused convolution and decay take no state."""
        return fusion not in ("convolution", "decay") and self._kernels.fuses(fusion)

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Continuation) -> Tensor:
        (_, length, channels), kept = x.shape, weight.shape[1] - 1
        earlier = documents.state(kept, channels, dtype=x.dtype)
        joined = torch.cat([earlier, x], 1)
        if documents.is_real is None:
            earlier.copy_(joined[:, length:])
        else:
            last = documents.counts + torch.arange(kept, device=x.device)
            earlier.copy_(joined.take_along_dim(last[..., None], 1))
        taps = widen(weight).T.contiguous()
        total = joined[:, :length] * taps[0]
        for shift in range(1, len(taps)):
            total.addcmul_(joined[:, shift : shift + length], taps[shift])
        return F.silu(total if bias is None else total.add_(bias), inplace=True).to(x.dtype)

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        documents: Continuation,
        unit: bool = False,
    ) -> Tensor:
        state = documents.state(v.shape[2], k.shape[3], v.shape[3])
        log_decay, beta = _without_padding(log_decay, documents), _without_padding(beta, documents)
        return self._kernels.delta_rule_from(state, q, k, v, log_decay, beta, unit)

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, documents: Continuation
    ) -> Tensor:
        state = documents.state(x.shape[2], b.shape[3], x.shape[3])
        return self._kernels.state_space_from(state, x, _without_padding(dt, documents), a, b, c, d)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Continuation, window: int = 0
    ) -> Tensor:
        """One tensor that is given as both k and v is kept once."""
        keys = documents.kv_cache(k, window).extended(k, documents)
        values = keys if v is k else documents.kv_cache(v, window).extended(v, documents)
        if q.shape[1] == 1:
            return _masked_attention(q, keys, values, documents.step_mask(window), scale)
        size = max(SCORES_AT_ONCE // (len(q) * q.shape[2] * keys.shape[2]), 1)
        blocks = zip(q.split(size, 1), documents.positions.split(size, 1), strict=True)
        return torch.cat(
            [_masked_attention(q, keys, values, documents.visible(at, window), scale) for q, at in blocks], 1
        )
