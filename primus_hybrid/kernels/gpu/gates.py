"""The fp32 factors of the recurrences, applied to 16-bit activations without making fp32 copies of them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import as_rows, tile, tiling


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
    BOUND: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the log-decay; or, given `d_out`, the gradient of x and this tile's `sums` for the rates and biases."""
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    rate = tl.load(rates + column, column < columns, 0)
    shifted = tl.load(x + row * stride + column, inside, 0).to(tl.float32)
    shifted += tl.load(biases + column, column < columns, 0)
    if BOUND is None:
        small = tl.exp(-tl.abs(shifted))
        # log(1 + small) by its series where adding 1 would round the slowest decays away.
        series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
        by_rate = -tl.maximum(shifted, 0.0) - tl.where(small < 0.03, series, tl.log(1 + small))
        log_decay = rate * by_rate
        by_x = -rate * tl.sigmoid(shifted)
    else:
        log_decay = BOUND * tl.sigmoid(rate * shifted)
        slope = log_decay * tl.sigmoid(-rate * shifted)
        by_rate = slope * shifted
        by_x = slope * rate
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


@triton.jit(do_not_specialize=["rows"])
def scale_heads_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    partner: tl.tensor,
    dots: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`result = x * factors + addend`, one factor a row, and each row's dot product with `partner`."""
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    at = row * columns + column
    values = tl.load(x + at, inside, 0).to(tl.float32)
    scaled = values * tl.load(factors + row, row < rows, 0)
    if addend is not None:
        scaled += tl.load(addend + at, inside, 0).to(tl.float32)
    tl.store(result + at, scaled, inside)
    if partner is not None:
        tl.store(dots + row, tl.sum(values * tl.load(partner + at, inside, 0).to(tl.float32), 1)[:, None], row < rows)


def _scale_heads(
    x: Tensor, factors: Tensor, addend: Tensor | None, partner: Tensor | None, dots: Tensor | None
) -> Tensor:
    rows, columns = factors.numel(), x.shape[-1]
    grid, size = tiling(rows, columns, widest=triton.next_power_of_2(columns))
    result = x.new_empty(x.shape)
    scale_heads_kernel[grid](x, factors, addend, result, partner, dots, rows, columns, **size, num_warps=8)
    return result


class ScaleHeads(torch.autograd.Function):
    """`x * factors[..., None] + addend` for contiguous x and addend [B, S, H, V], and fp32 factors [B, S, H]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factors: Tensor, addend: Tensor | None) -> Tensor:
        factors = factors.contiguous()
        ctx.save_for_backward(x, factors)
        return _scale_heads(x, factors, addend, None, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, factors = ctx.saved_tensors
        d_factors = torch.empty_like(factors)
        d_x = _scale_heads(d_out.contiguous(), factors, None, x, d_factors)
        return d_x, d_factors, d_out if ctx.needs_input_grad[2] else None
