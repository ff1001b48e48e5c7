"""Causal attention over documents, through torch's or AITER's fused kernels: the score matrix is never built."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from primus_hybrid.compat.aiter_attention import aiter_attention, can_run_aiter
from primus_hybrid.compat.flash_attention import can_run_packed, packed_flash_attention
from primus_hybrid.kernels.documents import Documents

ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
# cuDNN plans anew for each length it meets, so it suits whole rows only.
FIXED_LENGTH = [SDPBackend.CUDNN_ATTENTION, *ANY_LENGTH]


def _fit(x: Tensor, heads: int, width: int) -> Tensor:
    """x [B, S, groups, D] with the one head count and head size that every fused kernel accepts."""
    if x.shape[-1] < width:
        x = F.pad(x, (0, width - x.shape[-1]))
    if x.shape[2] < heads:
        x = x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)
    return x.contiguous()


def _whole_rows(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Documents, unfused: frozenset[str] = frozenset()
) -> Tensor:
    rows, length, heads, key_dim = q.shape
    value_dim = v.shape[-1]
    width = -(-max(key_dim, value_dim) // 8) * 8
    by_aiter = "aiter" not in unfused and can_run_aiter(q, width)
    q, k, v = (_fit(x, x.shape[2] if by_aiter else heads, width) for x in (q, k, v))
    if by_aiter:
        out = aiter_attention(q, k, v, scale, documents.offsets if documents.packed else None, documents.longest)
    elif not documents.packed:
        with sdpa_kernel(FIXED_LENGTH):
            out = _whole_rows(q, k, v, scale)
    elif can_run_packed(q):
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = packed_flash_attention(q, k, v, documents.offsets, documents.longest, scale).unflatten(0, (rows, length))
    else:
        lengths = documents.host_offsets.diff().tolist()
        pieces = zip(*(x.view(1, -1, heads, width).split(lengths, dim=1) for x in (q, k, v)), strict=True)
        with sdpa_kernel(ANY_LENGTH):
            out = torch.cat([_whole_rows(q, k, v, scale) for q, k, v in pieces], dim=1).view(v.shape)
    return out[..., :value_dim] if value_dim < width else out
