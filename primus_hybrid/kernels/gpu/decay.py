"""The log-decay of KDA and GDN in fp32, alone or with its running sum (cumsum), from 16-bit activations."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import THREADS, WALKING_WARPS, as_rows, sigmoid_of, tile, tiling

STRONGEST_DECAY = -18.0
"""FLA subtracts running sums of the log-decay, so one huge term costs its neighbours their precision. The exponential
of this floor is already below fp32's rounding."""
FLOOR = tl.constexpr(STRONGEST_DECAY)
LOG2_E = tl.constexpr(1.4426950408889634)
COLUMNS_PER_THREAD = 4


@triton.jit
def _log_decay(shifted: tl.tensor, rate: tl.tensor, bound: tl.tensor) -> tuple:
    """The log-decay, and its derivatives by `shifted` and by `rate`."""
    if bound is None:
        small = tl.exp(-tl.abs(shifted))
        # log(1 + small) by its series where adding 1 would round the slowest decays away.
        series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
        by_rate = -tl.maximum(shifted, 0.0) - tl.where(small < 0.03, series, tl.log(1 + small))
        log_decay = rate * by_rate
        by_x = -rate * sigmoid_of(shifted)
    else:
        log_decay = bound * sigmoid_of(rate * shifted)
        slope = log_decay * sigmoid_of(-rate * shifted)
        by_rate = slope * shifted
        by_x = slope * rate
    return log_decay, by_x, by_rate


@triton.jit(do_not_specialize=["rows"])
def log_decay_kernel(
    x: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    d_out: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    columns: tl.constexpr,
    bound: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the log-decay; or, given `d_out`, the gradient of x and this tile's `sums` for the rates and biases."""
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    rate = tl.load(rates + column, column < columns, 0)
    shifted = tl.load(x + row * stride + column, inside, 0).to(tl.float32)
    shifted += tl.load(biases + column, column < columns, 0)
    log_decay, by_x, by_rate = _log_decay(shifted, rate, bound)
    if d_out is None:
        tl.store(result + row * columns + column, log_decay, inside)
    else:
        d_log_decay = tl.load(d_out + row * columns + column, inside, 0)
        tl.store(result + row * columns + column, d_log_decay * by_x, inside)
        own_sums = sums + tl.program_id(0).to(tl.int64) * 2 * columns + column
        tl.store(own_sums, tl.sum(d_log_decay * by_rate, 0)[None, :], column < columns)
        tl.store(own_sums + columns, tl.sum(d_log_decay * by_x, 0)[None, :], column < columns)


class LogDecay(torch.autograd.Function):
    """x [B, S, H, K]; rates and biases [H K], contiguous and in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rates: Tensor, biases: Tensor, bound: float | None) -> Tensor:
        out = x.new_empty(x.shape, dtype=torch.float32)
        x = as_rows(x, len(rates))
        ctx.save_for_backward(x, rates, biases)
        ctx.sizes = len(x), x.stride(0), len(rates), None if bound is None else float(bound)
        grid, size = tiling(len(x), len(rates), widest=128)
        log_decay_kernel[grid](x, rates, biases, None, out, None, *ctx.sizes, **size, num_warps=8)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, rates, biases = ctx.saved_tensors
        grid, size = tiling(len(x), len(rates), widest=128)
        d_x, sums = x.new_empty(d_out.shape), rates.new_empty(grid[0], 2, len(rates))
        log_decay_kernel[grid](x, rates, biases, d_out.contiguous(), d_x, sums, *ctx.sizes, **size, num_warps=8)
        return d_x, *sums.sum(0), None


# The size of `sums` depends on the documents, and must not choose the binary.
@triton.jit(do_not_specialize=["sums"])
def running_decay_kernel(
    x: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    edges: tl.tensor,
    d_out: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    bound: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Walks along one chunk, and writes the running sum of its log-decay.

    Given `d_out`, it walks back, and writes the gradient of x and the chunk's `sums` for the rates and biases.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first, stop = tl.load(edges + chunk), tl.load(edges + chunk + 1)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = column < COLUMNS
    rate, bias = tl.load(rates + column, real, 0), tl.load(biases + column, real, 0)
    running = tl.zeros([WIDTH], tl.float32)
    d_rate, d_bias = running, running
    for step in range((stop - first).to(tl.int32)):
        row = first + step if d_out is None else stop - 1 - step
        shifted = tl.load(x + row * stride + column, real, 0).to(tl.float32) + bias
        log_decay, by_x, by_rate = _log_decay(shifted, rate, bound)
        if d_out is None:
            running += tl.where(log_decay < FLOOR, FLOOR, log_decay)
            tl.store(result + row * COLUMNS + column, running * LOG2_E, real)
        else:
            running += tl.load(d_out + row * COLUMNS + column, real, 0)
            d_log_decay = tl.where(log_decay < FLOOR, 0.0, running)
            tl.store(result + row * COLUMNS + column, d_log_decay * by_x, real)
            d_rate += d_log_decay * by_rate
            d_bias += d_log_decay * by_x
    if d_out is not None:
        tl.store(sums + chunk * 2 * COLUMNS + column, d_rate, real)
        tl.store(sums + (chunk * 2 + 1) * COLUMNS + column, d_bias, real)


def _walk(
    x: Tensor, rates: Tensor, biases: Tensor, edges: Tensor, bound: float | None, *tensors: Tensor | None
) -> None:
    x, width = as_rows(x, len(rates)), THREADS * COLUMNS_PER_THREAD
    grid = len(edges) - 1, triton.cdiv(len(rates), width)
    sizes = x.stride(0), None if bound is None else float(bound), len(rates), width
    running_decay_kernel[grid](x, rates, biases, edges, *tensors, *sizes, num_warps=WALKING_WARPS)


def running_decay(x: Tensor, rates: Tensor, biases: Tensor, edges: Tensor, bound: float | None) -> Tensor:
    """`LogDecay`, floored and summed along the tokens between two `edges`, as a logarithm to base 2."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    _walk(x, rates, biases, edges, bound, None, out, None)
    return out


def running_decay_backward(
    d_sum: Tensor, x: Tensor, rates: Tensor, biases: Tensor, edges: Tensor, bound: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the rates and the biases. As FLA gives it, `d_sum` is that of the natural logarithm."""
    d_x, sums = x.new_empty(x.shape), rates.new_empty(len(edges) - 1, 2, len(rates))
    _walk(x, rates, biases, edges, bound, d_sum, d_x, sums)
    d_rates, d_biases = sums.sum(0)
    return d_x, d_rates, d_biases
