"""The largest logit of each attention head, which the fused kernels do not give."""

import itertools
import math
from bisect import bisect_right

import torch
from torch import Tensor

from primus_hybrid.kernels.documents import Documents

SCORES_AT_ONCE = 2**24
LARGEST_BLOCK = 2048


@torch.no_grad()
def largest_logits(q: Tensor, k: Tensor, scale: float, documents: Documents, window: int = 0) -> Tensor:
    """[heads] in fp32, over what attention sees outside padding, for q [B, S, heads, D] and k [B, S, groups, D]."""
    (rows, length), heads, earlier = k.shape[:2], q.shape[2], k.shape[1] - q.shape[1]
    block = min(math.isqrt(SCORES_AT_ONCE // heads), LARGEST_BLOCK) or 1
    offsets, index = documents.host_offsets.tolist(), torch.arange(length, device=q.device)
    beginnings, largest = index - documents.positions, q.new_full((heads,), -torch.inf)
    if window:
        beginnings = beginnings.maximum(index - window + 1)
    for row, first in itertools.product(range(rows), range(earlier, length, block)):
        own = slice(first, first + block)
        queries = q[row, first - earlier : own.stop - earlier].unflatten(1, (k.shape[2], -1))
        earliest = offsets[bisect_right(offsets, row * length + first) - 1] - row * length
        earliest = max(earliest, first - window + 1) if window else earliest
        for seen in (slice(at, at + block) for at in range(earliest, min(own.stop, length), block)):
            scores = torch.einsum("tgrd,sgd->grts", queries, k[row, seen])
            hidden = (index[seen] > index[own, None]) | (index[seen] < beginnings[row, own, None])
            if documents.padding is not None:
                hidden |= documents.padding[row, own, None]
            largest = largest.maximum(scores.masked_fill_(hidden, -torch.inf).amax((2, 3)).flatten())
    return largest.float() * scale
