"""The largest logit of each attention head, which the fused kernels do not give."""

from bisect import bisect_right

import torch
from torch import Tensor

from primus_hybrid.kernels.documents import Documents

SCORES_AT_ONCE = 2**25


@torch.no_grad()
def largest_logits(q: Tensor, k: Tensor, scale: float, documents: Documents) -> Tensor:
    """[heads] in fp32, over the pairs that attention sees, for q [B, S, heads, D] and k [B, S, groups, D]."""
    rows, length, heads, _ = q.shape
    block, offsets = max(SCORES_AT_ONCE // (heads * documents.longest), 1), documents.host_offsets.tolist()
    block = min(block, documents.longest)
    index, largest = torch.arange(length, device=q.device), q.new_full((heads,), -torch.inf)
    for row in range(rows):
        for first in range(0, length, block):
            earliest = offsets[bisect_right(offsets, row * length + first) - 1] - row * length
            queries, keys = slice(first, first + block), slice(earliest, first + block)
            scores = torch.einsum("tgrd,sgd->grts", q[row, queries].unflatten(1, (k.shape[2], -1)), k[row, keys])
            distance = index[queries, None] - index[keys]
            unseen = (distance < 0) | (distance > documents.positions[row, queries, None])
            largest = largest.maximum(scores.masked_fill_(unseen, -torch.inf).amax((2, 3)).flatten())
    return largest.float() * scale
