"""RoPE in one pass each way, which also carries over the channels that it leaves alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import as_rows, tile, tiling


@triton.jit(do_not_specialize=["rows"])
def rope_kernel(
    x: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row is one head of one token. The backward pass turns each pair back, and returns it to where it came from."""
    row, lane, inside = tile(rows, PAIRS, HEIGHT, WIDTH)
    token, size = row // HEADS, PLAIN + 2 * PAIRS
    source, target = x + token * stride + row % HEADS * size, result + row * size
    if PLAIN > 0:
        column = tl.arange(0, triton.next_power_of_2(PLAIN))[None, :]
        copied = (row < rows) & (column < PLAIN)
        tl.store(target + column, tl.load(source + column, copied), copied)
    angles = table + tl.load(positions + token, row < rows, 0) * 2 * PAIRS + lane
    cos, sin = tl.load(angles, inside, 0), tl.load(angles + PAIRS, inside, 0)
    if BACKWARD:
        sin = -sin
    twice = tl.arange(0, 2 * WIDTH)[None, :]
    both = (row < rows) & (twice < 2 * PAIRS)
    if ADJACENT and not BACKWARD:
        first, second = tl.split(tl.load(source + PLAIN + twice, both, 0).to(tl.float32).reshape(HEIGHT, WIDTH, 2))
    else:
        first = tl.load(source + PLAIN + lane, inside, 0).to(tl.float32)
        second = tl.load(source + PLAIN + PAIRS + lane, inside, 0).to(tl.float32)
    first, second = first * cos - second * sin, second * cos + first * sin
    if ADJACENT and BACKWARD:
        tl.store(target + PLAIN + twice, tl.join(first, second).reshape(HEIGHT, 2 * WIDTH), both)
    else:
        tl.store(target + PLAIN + lane, first, inside)
        tl.store(target + PLAIN + PAIRS + lane, second, inside)


def _launch(x: Tensor, backward: bool, table: Tensor, positions: Tensor, adjacent: bool) -> Tensor:
    (heads, size), pairs, result = x.shape[2:], table.shape[-1], x.new_empty(x.shape)
    x = as_rows(x, heads * size)
    rows = len(x) * heads
    (programs, _), tile_size = tiling(rows, size, widest=triton.next_power_of_2(size))
    settings = heads, size - 2 * pairs, pairs, adjacent, backward, tile_size["HEIGHT"], triton.next_power_of_2(pairs)
    rope_kernel[(programs,)](x, table, positions, result, rows, x.stride(0), *settings, num_warps=8)
    return result


class Rotate(torch.autograd.Function):
    """`Kernels.rotate`, with each token's position in its document."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, adjacent: bool, positions: Tensor) -> Tensor:
        ctx.settings = table.contiguous(), positions, adjacent
        return _launch(x, False, *ctx.settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return _launch(d_out.contiguous(), True, *ctx.settings), None, None, None
