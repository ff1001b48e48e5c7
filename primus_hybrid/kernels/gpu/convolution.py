"""A recurrent mixer's convolution, SiLU, split and L2 norm, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import TILE_ELEMENTS, as_rows
from primus_hybrid.kernels.reference import L2_NORM_EPS
from primus_hybrid.kernels.shared_gradient import gradient_place

EPSILON = tl.constexpr(L2_NORM_EPS)
TILES_A_PROGRAM = 8
"""Going backward. A program writes one sum for the weights, however many tiles it takes."""


@triton.jit
def _one_part(
    common: tl.tuple,
    part: tl.tensor,
    index: tl.tensor,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    COPIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    x: tl.tensor,
    bias: tl.tensor,
    d_x: tl.tensor,
    sums: tl.tensor,
) -> None:
    """Works on the `index`th run of `SPAN` channels of the part, which begins at channel `FIRST`.

    Unless `COPIES` is 0, that run is a head to normalise, and the part holds so many copies of it.
    """
    weight, positions, rows, stride, d_stride = common
    lane, step_in = tl.arange(0, WIDTH)[None, :], tl.arange(0, HEIGHT)[:, None]
    column = index * SPAN + lane
    TIMES: tl.constexpr = COPIES if COPIES > 0 else 1
    channel, real = FIRST + column, (lane < SPAN) & (column < COLUMNS)
    # A token's gradient comes from the tokens after it, so going backward the tiles overlap.
    own: tl.constexpr = HEIGHT if d_x is None else HEIGHT - TAPS + 1
    slot = tl.arange(0, triton.next_power_of_2(TAPS + 1))[:, None]
    totals = tl.zeros([triton.next_power_of_2(TAPS + 1), WIDTH], tl.float32)
    start = tl.program_id(0).to(tl.int64) * STEPS * own
    for step in range(tl.minimum(tl.cdiv(rows - start, own), STEPS).to(tl.int32)):
        row = start + step * own + step_in
        position = tl.load(positions + row, row < rows, -1)
        mixed = tl.zeros([HEIGHT, WIDTH], tl.float32)
        if bias is not None:
            mixed += tl.load(bias + channel, real, 0).to(tl.float32)
        for lag in tl.static_range(TAPS):
            earlier = tl.load(x + (row - lag) * stride + channel, real & (position >= lag), 0).to(tl.float32)
            mixed += earlier * tl.load(weight + channel * TAPS + (TAPS - 1 - lag), real, 0).to(tl.float32)
        sigmoid = tl.sigmoid(mixed)
        out = mixed * sigmoid
        at, inside = part + (row * COLUMNS + index * SPAN) * TIMES + lane, real & (row < rows)
        if COPIES > 0:
            shrink = tl.rsqrt(tl.sum(out * out, 1) + EPSILON)[:, None]
            out *= shrink
        if d_x is None:
            for copy in tl.static_range(TIMES):
                tl.store(at + copy * SPAN, out, inside)
        else:
            d_out = tl.zeros([HEIGHT, WIDTH], tl.float32)
            for copy in tl.static_range(TIMES):
                d_out += tl.load(at + copy * SPAN, inside, 0).to(tl.float32)
            if COPIES > 0:
                d_out = (d_out - out * tl.sum(d_out * out, 1)[:, None]) * shrink
            d_mixed = d_out * sigmoid * (1 + mixed * (1 - sigmoid))
            d_own = tl.where(step_in < own, d_mixed, 0.0)
            totals += tl.where(slot == TAPS, tl.sum(d_own, 0)[None, :], 0.0)
            d_input = tl.zeros([HEIGHT, WIDTH], tl.float32)
            for lag in tl.static_range(TAPS):
                earlier = tl.load(x + (row - lag) * stride + channel, real & (position >= lag), 0).to(tl.float32)
                totals += tl.where(slot == TAPS - 1 - lag, tl.sum(d_own * earlier, 0)[None, :], 0.0)
                tap = tl.load(weight + channel * TAPS + (TAPS - 1 - lag), real, 0).to(tl.float32)
                sent = tl.where(position >= lag, d_mixed * tap, 0.0)
                if lag > 0:
                    sent = tl.gather(sent, tl.broadcast_to((step_in + lag) % HEIGHT, [HEIGHT, WIDTH]), 0)
                d_input += sent
            tl.store(d_x + row * d_stride + channel, d_input, inside & (step_in < own))
    if d_x is not None:
        own_sums = sums + (tl.program_id(0).to(tl.int64) * (TAPS + 1) + slot) * CHANNELS
        tl.store(own_sums + channel, totals, real & (slot <= TAPS))


@triton.jit(do_not_specialize=["rows"])
def conv_split_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    d_x: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    d_stride: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    SPAN: tl.constexpr,
    COPIES: tl.constexpr,
    TAPS: tl.constexpr,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the three parts, of A, B and C channels. Given `d_x`, it reads their gradients from there instead."""
    common = weight, positions, rows, stride, d_stride
    in_first = tl.program_id(1)
    in_second = in_first - (A + SPAN - 1) // SPAN
    in_third = in_second - (B + SPAN - 1) // SPAN
    ALL: tl.constexpr = A + B + C
    if in_second < 0:
        _one_part(common, first, in_first, 0, A, SPAN, COPIES, ALL, TAPS, STEPS, HEIGHT, WIDTH, x, bias, d_x, sums)
    elif in_third < 0:
        _one_part(common, second, in_second, A, B, SPAN, COPIES, ALL, TAPS, STEPS, HEIGHT, WIDTH, x, bias, d_x, sums)
    else:
        _one_part(common, third, in_third, A + B, C, WIDTH, 0, ALL, TAPS, STEPS, HEIGHT, WIDTH, x, bias, d_x, sums)


def _launch(ctx: Any, inputs: tuple[Any, ...], parts: list[Tensor], d_x: Tensor | None) -> Tensor | None:
    """Going backward it gives each program's sums [programs, taps + 1, channels], the last of which is the bias's."""
    x, weight = inputs[:2]
    (rows, channels), taps, span = x.shape, weight.shape[1], ctx.head_dim or 64
    width = triton.next_power_of_2(span)
    height = max(TILE_ELEMENTS // width, triton.next_power_of_2(4 * taps))
    steps, own = (1, height) if d_x is None else (TILES_A_PROGRAM, height - taps + 1)
    across = sum(map(triton.cdiv, ctx.widths, (span, span, width)))
    grid = triton.cdiv(rows, steps * own), across
    sums = None if d_x is None else x.new_empty(grid[0], taps + 1, channels, dtype=torch.float32)
    strides = x.stride(0), 0 if d_x is None else d_x.stride(0)
    sizes = *ctx.widths, span, ctx.copies if ctx.head_dim else 0, taps, steps, height, width
    conv_split_kernel[grid](*inputs, *parts, d_x, sums, rows, *strides, *sizes, num_warps=8)
    return sums


class ConvSplit(torch.autograd.Function):
    """`Kernels.conv_split`, with each token's position in its document."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        widths: tuple[int, ...],
        head_dim: int | None,
        copies: int,
        positions: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.widths, ctx.head_dim, ctx.copies, ctx.d_x = widths, head_dim, copies, gradient_place(x)
        inputs = as_rows(x, x.shape[-1]), weight.contiguous(), None if bias is None else bias.contiguous(), positions
        ctx.save_for_backward(*inputs)
        parts = [
            x.new_empty(*x.shape[:-1], width * times) for width, times in zip(widths, (copies, copies, 1), strict=True)
        ]
        _launch(ctx, inputs, parts, None)
        return tuple(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, _ = inputs = ctx.saved_tensors
        d_x = ctx.d_x()
        sums = _launch(ctx, inputs, [d_part.contiguous() for d_part in d_parts], d_x.view(x.shape))
        assert sums is not None
        totals = sums.sum(0).to(weight.dtype)
        return d_x, totals[:-1].T, None if bias is None else totals[-1], None, None, None, None
