"""Causal attention over documents, through torch's or AITER's fused kernels: the score matrix is never built."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from primus_hybrid.compat.aiter_attention import aiter_attention, can_run_aiter
from primus_hybrid.compat.flash_attention import can_run_late_queries, can_run_packed, packed_flash_attention
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.reference import share_heads

ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
# cuDNN plans anew for each length it meets, so it suits whole rows only.
FIXED_LENGTH = [SDPBackend.CUDNN_ATTENTION, *ANY_LENGTH]


def _fit(x: Tensor, heads: int, width: int) -> Tensor:
    """x [B, S, groups, D] with the one head count and head size that every fused kernel accepts."""
    if x.shape[-1] < width:
        x = F.pad(x, (0, width - x.shape[-1]))
    if x.shape[2] < heads:
        x = share_heads(x, heads)
    return x.contiguous()


def _whole_rows(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)


def _banded(q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Documents, window: int) -> Tensor:
    """Each block of `window` queries meets its own keys and those of the block before, under a mask."""
    rows, length = q.shape[:2]
    rest = -length % window

    def blocks(x: Tensor, before: int) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, before * window, rest)).unflatten(1, (-1, window))
        return (torch.cat([padded[:, :-1], padded[:, 1:]], 2) if before else padded).flatten(0, 1).transpose(1, 2)

    index = torch.arange(2 * window, device=q.device)
    lag = index[window:, None] - index
    reach = F.pad(documents.positions.clamp(max=window - 1), (0, rest)).view(-1, 1, window, 1)
    with sdpa_kernel(ANY_LENGTH):
        out = F.scaled_dot_product_attention(
            blocks(q, 0), blocks(k, 1), blocks(v, 1), (lag >= 0) & (lag <= reach), scale=scale
        )
    return out.transpose(1, 2).reshape(rows, -1, *v.shape[2:])[:, :length]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    documents: Documents,
    unfused: frozenset[str] = frozenset(),
    window: int = 0,
) -> Tensor:
    window = window if window < documents.length else 0
    rows, length, heads, key_dim = q.shape
    earlier = k.shape[1] - length
    value_dim = v.shape[-1]
    width = -(-max(key_dim, value_dim) // 8) * 8
    by_aiter = "aiter" not in unfused and not (window or earlier) and can_run_aiter(q, width)
    q, k, v = (_fit(x, x.shape[2] if by_aiter else heads, width) for x in (q, k, v))
    if earlier and not can_run_late_queries(q, window):
        # The other kernels align their masks with the first key, so the earlier tokens get queries that nothing reads.
        out = attention(F.pad(q, (0, 0, 0, 0, earlier, 0)), k, v, scale, documents, unfused, window)[:, earlier:]
    elif by_aiter:
        out = aiter_attention(q, k, v, scale, documents.offsets if documents.packed else None, documents.longest)
    elif not (documents.packed or window or earlier):
        with sdpa_kernel(FIXED_LENGTH):
            out = _whole_rows(q, k, v, scale)
    elif can_run_packed(q):
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = packed_flash_attention(q, k, v, documents.offsets, documents.longest, scale, window)
        out = out.unflatten(0, (rows, length))
    elif window:
        out = _banded(q, k, v, scale, documents, window)
    else:
        lengths = documents.host_offsets.diff().tolist()
        pieces = zip(*(x.view(1, -1, heads, width).split(lengths, dim=1) for x in (q, k, v)), strict=True)
        with sdpa_kernel(ANY_LENGTH):
            out = torch.cat([_whole_rows(q, k, v, scale) for q, k, v in pieces], dim=1).view(v.shape)
    return out[..., :value_dim] if value_dim < width else out
