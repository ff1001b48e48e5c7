"""A recurrent mixer's convolution, SiLU, split and L2 norm, in one pass each way.

Each row of a program's tile walks along a run of tokens. A thread keeps the taps, the last inputs, the unfinished
gradients and the weights' sums of its channels in registers, so the loop reads nothing twice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import as_rows, sigmoid_of, walking_tile
from primus_hybrid.kernels.reference import L2_NORM_EPS
from primus_hybrid.kernels.shared_gradient import gradient_place

EPSILON = tl.constexpr(L2_NORM_EPS)
RUN = 64
"""Tokens, at most. Going backward a run also visits the few tokens after it, whose gradients reach into it."""


@triton.jit
def _walk(
    common: tl.tuple,
    bias: tl.tensor,
    d_x: tl.tensor,
    sums: tl.tensor,
    part: tl.tensor,
    index: tl.tensor,
    OFFSET: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    COPIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Works on the `index`th `SPAN` channels of the part, which begins at channel `OFFSET`.

    Unless `COPIES` is 0, they are a head to normalise, and the part holds so many copies of it.
    The tuples have an entry for each lag, from 0 on.
    """
    x, weight, positions, rows, run, stride, d_stride = common
    TIMES: tl.constexpr = COPIES if COPIES > 0 else 1
    lane = tl.arange(0, WIDTH)[None, :]
    channel = OFFSET + index * SPAN + lane
    # Where it can, a load goes without a mask, which is a branch on gfx942. So rows are clamped, and masked later.
    if SPAN == WIDTH and COLUMNS % SPAN == 0:
        real = tl.full([1, WIDTH], True, tl.int1)
    else:
        real = (lane < SPAN) & (index * SPAN + lane < COLUMNS)
    start = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]) * run
    zeros = tl.zeros([HEIGHT, WIDTH], tl.float32)
    shift = zeros if bias is None else zeros + tl.load(bias + channel, real, 0).to(tl.float32)

    taps: tl.tuple = ()
    inputs: tl.tuple = ()
    d_inputs: tl.tuple = ()
    d_taps: tl.tuple = ()
    d_shift = zeros
    for lag in tl.static_range(TAPS):
        before = tl.minimum(tl.maximum(start - 1 - lag, 0), rows - 1)
        earlier = tl.load(x + before * stride + channel, real, 0)
        taps += (tl.load(weight + channel * TAPS + (TAPS - 1 - lag), real, 0).to(tl.float32),)
        inputs += (earlier.to(tl.float32),)
        d_inputs += (zeros,)
        d_taps += (zeros,)

    for step in range(run if d_x is None else run + TAPS - 1):
        is_token, row = start + step < rows, tl.minimum(start + step, rows - 1)
        at = part + (row * COLUMNS + index * SPAN) * TIMES + lane
        position = tl.where(is_token, tl.load(positions + row).to(tl.int32), 0)
        window: tl.tuple = (tl.load(x + row * stride + channel, real, 0).to(tl.float32),)
        mixed = shift + window[0] * taps[0]
        for lag in tl.static_range(1, TAPS):
            window += (tl.where(position >= lag, inputs[lag - 1], 0.0),)
            mixed += window[lag] * taps[lag]
        inputs = window
        sigmoid = sigmoid_of(mixed)
        opened = mixed * sigmoid
        out = opened
        if COPIES > 0:
            shrink = tl.rsqrt(tl.sum(opened * opened, 1) + EPSILON)[:, None]
            out = opened * shrink

        if d_x is None:
            for copy in tl.static_range(TIMES):
                tl.store(at + copy * SPAN, out, real & is_token)
        else:
            d_out = tl.load(at, real, 0).to(tl.float32)
            for copy in tl.static_range(1, TIMES):
                d_out += tl.load(at + copy * SPAN, real, 0).to(tl.float32)
            if COPIES > 0:
                d_out = (d_out - out * tl.sum(d_out * out, 1)[:, None]) * shrink
            d_mixed = d_out * (sigmoid + opened * (1 - sigmoid))
            d_own = tl.where(is_token & (step < run), d_mixed, 0.0)  # The next run adds the rest to its own sums.
            d_shift += d_own
            new_d_inputs: tl.tuple = (d_mixed * taps[0],)
            new_d_taps: tl.tuple = (d_taps[0] + d_own * window[0],)
            for lag in tl.static_range(1, TAPS):
                new_d_inputs += (d_inputs[lag - 1] + tl.where(position >= lag, d_mixed, 0.0) * taps[lag],)
                new_d_taps += (d_taps[lag] + d_own * window[lag],)
            d_inputs, d_taps = new_d_inputs, new_d_taps
            done = start + step - (TAPS - 1)
            tl.store(d_x + done * d_stride + channel, d_inputs[TAPS - 1], real & (step >= TAPS - 1) & (done < rows))

    if d_x is not None:
        own_sums = sums + tl.program_id(0).to(tl.int64) * (TAPS + 1) * CHANNELS + channel
        for lag in tl.static_range(TAPS):
            tl.store(own_sums + (TAPS - 1 - lag) * CHANNELS, tl.sum(d_taps[lag], 0)[None, :], real)
        if bias is not None:
            tl.store(own_sums + TAPS * CHANNELS, tl.sum(d_shift, 0)[None, :], real)


@triton.jit(do_not_specialize=["rows", "run"])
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
    run: tl.tensor,
    stride: tl.tensor,
    d_stride: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    SPAN: tl.constexpr,
    COPIES: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the three parts, of A, B and C channels. Given `d_x`, it reads their gradients from there instead."""
    common = x, weight, positions, rows, run, stride, d_stride
    in_first = tl.program_id(1)
    in_second = in_first - (A + SPAN - 1) // SPAN
    in_third = in_second - (B + SPAN - 1) // SPAN
    ALL: tl.constexpr = A + B + C
    if in_second < 0:
        _walk(common, bias, d_x, sums, first, in_first, 0, A, SPAN, COPIES, ALL, TAPS, HEIGHT, WIDTH)
    elif in_third < 0:
        _walk(common, bias, d_x, sums, second, in_second, A, B, SPAN, COPIES, ALL, TAPS, HEIGHT, WIDTH)
    else:
        _walk(common, bias, d_x, sums, third, in_third, A + B, C, WIDTH, 0, ALL, TAPS, HEIGHT, WIDTH)


def _launch(ctx: Any, inputs: tuple[Any, ...], parts: list[Tensor], d_x: Tensor | None) -> Tensor | None:
    """Going backward it gives each program's sums [programs, taps + 1, channels], the last of which is the bias's."""
    x, weight = inputs[:2]
    (rows, channels), taps, span = x.shape, weight.shape[1], ctx.head_dim or 128
    size = walking_tile(span)
    height, width = size["HEIGHT"], size["WIDTH"]
    run = min(RUN, triton.cdiv(rows, height))
    grid = triton.cdiv(rows, height * run), sum(map(triton.cdiv, ctx.widths, (span, span, width)))
    sums = None if d_x is None else x.new_empty(grid[0], taps + 1, channels, dtype=torch.float32)
    strides = x.stride(0), 0 if d_x is None else d_x.stride(0)
    sizes = *ctx.widths, span, ctx.copies if ctx.head_dim else 0, taps
    conv_split_kernel[grid](*inputs, *parts, d_x, sums, rows, run, *strides, *sizes, **size)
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
