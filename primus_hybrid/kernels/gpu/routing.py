"""Carrying tokens to their experts and back, in one pass each way and without atomic sums.

`places` [T, K] holds the row of each of a token's K copies among all T K copies. Every row occurs exactly once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.compat.pinned import send
from primus_hybrid.kernels.gpu.tiles import tile, tiling


@triton.jit(do_not_specialize=["rows"])
def routing_kernel(
    tokens: tl.tensor,
    copies: tl.tensor,
    weights: tl.tensor,
    copies_weights: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    K: tl.constexpr,
    OUTWARD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes each token to its copies if OUTWARD, and else their sum to the token. Any weights go the same way."""
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    carries_weight = (row < rows) & (tl.program_id(1) == 0)
    own = tokens + row * columns + column
    value = tl.load(own, inside, 0) if OUTWARD else tl.zeros((HEIGHT, WIDTH), tl.float32)
    for k in tl.static_range(K):
        place = tl.load(places + row * K + k, row < rows, 0).to(tl.int64)
        if OUTWARD:
            tl.store(copies + place * columns + column, value, inside)
            if weights is not None:
                tl.store(copies_weights + place, tl.load(weights + row * K + k, carries_weight), carries_weight)
        else:
            value += tl.load(copies + place * columns + column, inside, 0).to(tl.float32)
            if weights is not None:
                tl.store(weights + row * K + k, tl.load(copies_weights + place, carries_weight), carries_weight)
    if not OUTWARD:
        tl.store(own, value, inside)


def _carry(x: Tensor, weights: Tensor | None, places: Tensor, outward: bool) -> tuple[Tensor, Tensor | None]:
    (rows, k), columns = places.shape, x.shape[1]
    if len(x) != (rows if outward else rows * k):
        raise ValueError(f"{len(x)} rows do not fit {rows} tokens with {k} copies each.")
    x, out, out_weights = x.contiguous(), x.new_empty(rows * k if outward else rows, columns), None
    if weights is not None:
        weights, out_weights = weights.contiguous(), weights.new_empty((rows * k,) if outward else (rows, k))
    if rows:  # A rank's experts may get no tokens.
        grid, size = tiling(rows, columns, widest=1024)
        tensors = (x, out, weights, out_weights) if outward else (out, x, out_weights, weights)
        routing_kernel[grid](*tensors, places, rows, columns, k, outward, **size, num_warps=8)
    return out, out_weights


class Spread(torch.autograd.Function):
    """Tokens [T, H] and weights [T, K] to copies [T K, H] and their weights [T K]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, places: Tensor) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(places)
        return _carry(x, weights, places, outward=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_copies: Tensor, d_weights: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return *_carry(d_copies, d_weights, ctx.saved_tensors[0], outward=False), None


class Collect(torch.autograd.Function):
    """Copies [T K, H] to each token's sum [T, H], which is taken in fp32."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _carry(copies, None, places, outward=False)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return _carry(d_out, None, ctx.saved_tensors[0], outward=True)[0], None


def sort_by_expert(x: Tensor, weights: Tensor, chosen: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The copies by expert and then by token, their weights, and `places`.

    x [T, H]; weights [T, E]; chosen [T, E] is true for exactly `top_k` experts of each token.
    """
    by_expert = chosen.T.to(torch.int32, memory_format=torch.contiguous_format)
    ranks = by_expert.flatten().cumsum(0, dtype=torch.int32).view_as(by_expert)
    experts = chosen.view(torch.uint8).topk(top_k, sorted=False).indices
    places = ranks.T.gather(1, experts).sub_(1).contiguous()
    copies, copies_weights = Spread.apply(x, weights.gather(1, experts), places)
    return copies, copies_weights, places


def merge_senders(x: Tensor, weights: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for copies x [N, H] that lie by sender and then by expert. counts [senders, experts] is on the host."""
    sizes, by_expert = counts.flatten(), counts.T.flatten()
    ends = by_expert.cumsum(0).view(counts.T.shape).T.flatten()
    shifts, sizes = send(torch.stack([ends - sizes.cumsum(0), sizes]), x.device)
    places = torch.arange(len(x), device=x.device).add_(shifts.repeat_interleave(sizes, output_size=len(x)))[:, None]
    copies, copies_weights = Spread.apply(x, weights[:, None], places)
    return copies, copies_weights, places
