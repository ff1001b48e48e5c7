"""The work around Mamba2's scan: the step size before it, and the skip, the gate and the norm after it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import as_rows, share_tiles, sigmoid_of, tile, tiling, walking_tile, whole_rows
from primus_hybrid.kernels.shared_gradient import gradient_place


@triton.jit(do_not_specialize=["rows"])
def spread_groups_kernel(
    b: tl.tensor,
    c: tl.tensor,
    dt: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
    d_b: tl.tensor,
    d_c: tl.tensor,
    d_dt: tl.tensor,
    rows: tl.tensor,
    STATE: tl.constexpr,
    HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row is one group of one token. Writes its `HEADS` keys `dt b` and queries `c`.

    Given `d_b`, it reads their gradients from there instead, and writes those of b, c and dt.
    """
    row, column, inside = tile(rows, STATE, HEIGHT, WIDTH)
    at = row * STATE + column
    written = tl.load(b + at, inside, 0).to(tl.float32)
    if d_b is None:
        read = tl.load(c + at, inside, 0)
        for head in range(HEADS):
            own = row * HEADS + head
            tl.store(keys + own * STATE + column, written * tl.load(dt + own, row < rows, 0), inside)
            tl.store(queries + own * STATE + column, read, inside)
    else:
        d_written = tl.zeros([HEIGHT, WIDTH], tl.float32)
        d_read = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for head in range(HEADS):
            own = row * HEADS + head
            d_key = tl.load(keys + own * STATE + column, inside, 0).to(tl.float32)
            d_written += d_key * tl.load(dt + own, row < rows, 0)
            d_read += tl.load(queries + own * STATE + column, inside, 0).to(tl.float32)
            tl.store(d_dt + own, tl.sum(d_key * written, 1)[:, None], row < rows)
        tl.store(d_b + at, d_written, inside)
        tl.store(d_c + at, d_read, inside)


def _spread(b: Tensor, c: Tensor | None, dt: Tensor, *tensors: Tensor | None) -> None:
    rows, state = b.shape[:-1].numel(), b.shape[-1]
    grid, size = whole_rows(rows, state)
    spread_groups_kernel[grid](b, c, dt, *tensors, rows, state, dt.numel() // rows, **size)


class SpreadGroups(torch.autograd.Function):
    """The scan's keys and queries [B, S, H, state], from b and c [B, S, groups, state] and dt [B, S, H].

    The step size goes into the keys, which have to be copied for each head anyway, and not into the values.
    """

    @staticmethod
    def forward(ctx: Any, b: Tensor, c: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        b, c, dt = b.contiguous(), c.contiguous(), dt.contiguous()
        ctx.save_for_backward(b, dt)
        keys, queries = (b.new_empty(*dt.shape, b.shape[-1]) for _ in range(2))
        _spread(b, c, dt, keys, queries, None, None, None)
        return keys, queries

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_keys: Tensor, d_queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        b, dt = ctx.saved_tensors
        d_b, d_c, d_dt = torch.empty_like(b), torch.empty_like(b), torch.empty_like(dt)
        _spread(b, None, dt, d_keys.contiguous(), d_queries.contiguous(), d_b, d_c, d_dt)
        return d_b, d_c, d_dt


@triton.jit(do_not_specialize=["rows", "steps"])
def skip_gate_norm_kernel(
    y: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_gate: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    gate_stride: tl.tensor,
    d_gate_stride: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the norm of `(y + factors x) silu(gate)` over one group of channels.

    Given `d_out`, it writes the gradients of y, x and the gate, and this program's `sums` for the weight and factors.
    """
    lane = tl.arange(0, WIDTH)[None, :]
    channel, real = tl.program_id(1) * GROUP + lane, lane < GROUP
    gain = tl.load(weight + channel, real, 0).to(tl.float32)
    factor = tl.load(factors + channel, real, 0)
    d_gain = tl.zeros([HEIGHT, WIDTH], tl.float32)
    d_factor = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for step in range(steps):
        row = (tl.program_id(0).to(tl.int64) * steps + step) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        at, inside = row * CHANNELS + channel, real & (row < rows)
        skipped = tl.load(x + at, inside, 0).to(tl.float32)
        total = tl.load(y + at, inside, 0).to(tl.float32) + factor * skipped
        raw = tl.load(gate + row * gate_stride + channel, inside, 0).to(tl.float32)
        sigmoid = sigmoid_of(raw)
        opening = raw * sigmoid
        gated = total * opening
        shrink = tl.rsqrt(tl.sum(gated * gated, 1)[:, None] * (1 / GROUP) + eps)
        unit = gated * shrink
        if d_out is None:
            tl.store(result + at, unit * gain, inside)
        else:
            d_scaled = tl.load(d_out + at, inside, 0).to(tl.float32)
            d_unit = d_scaled * gain
            d_gated = (d_unit - unit * (tl.sum(d_unit * unit, 1)[:, None] * (1 / GROUP))) * shrink
            d_total = d_gated * opening
            slope = sigmoid + opening * (1 - sigmoid)
            tl.store(result + at, d_total, inside)
            tl.store(d_x + at, d_total * factor, inside)
            tl.store(d_gate + row * d_gate_stride + channel, d_gated * total * slope, inside)
            d_gain += d_scaled * unit
            d_factor += d_total * skipped
    if d_out is not None:
        own_sums = sums + tl.program_id(0).to(tl.int64) * 2 * CHANNELS + channel
        tl.store(own_sums, tl.sum(d_gain, 0)[None, :], real)
        tl.store(own_sums + CHANNELS, tl.sum(d_factor, 0)[None, :], real)


class SkipGateNorm(torch.autograd.Function):
    """`Kernels.skip_gate_norm`, with a factor for each channel. The gate's gradient is written in place."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, factors: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int
    ) -> Tensor:
        channels = len(weight)
        ctx.d_gate, gate = gradient_place(gate), as_rows(gate, channels)
        inputs = y.contiguous(), x.contiguous(), factors.contiguous(), gate, weight.contiguous()
        ctx.save_for_backward(*inputs)
        ctx.size = walking_tile(channels // groups)
        ctx.tiles = triton.cdiv(len(gate), ctx.size["HEIGHT"])
        ctx.groups, ctx.settings = groups, (eps, channels, channels // groups)
        out = y.new_empty(y.shape)
        outputs, sizes = (out, None, None, None, None), (len(gate), 1, gate.stride(0), 0)
        skip_gate_norm_kernel[ctx.tiles, groups](*inputs, *outputs, *sizes, *ctx.settings, **ctx.size)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        y, x, factors, gate, weight = inputs = ctx.saved_tensors
        programs, steps = share_tiles(ctx.tiles, y.device, across=ctx.groups)
        d_y, d_x, d_gate = torch.empty_like(y), torch.empty_like(x), ctx.d_gate()
        d_rows, sums = d_gate.view(gate.shape), factors.new_empty(programs, 2, len(weight))
        outputs = d_y, d_out.contiguous(), d_x, d_rows, sums
        sizes = len(gate), steps, gate.stride(0), d_rows.stride(0)
        skip_gate_norm_kernel[programs, ctx.groups](*inputs, *outputs, *sizes, *ctx.settings, **ctx.size)
        d_weight, d_factors = sums.sum(0)
        return d_y, d_x, d_factors, d_gate, d_weight.to(weight.dtype), None, None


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
