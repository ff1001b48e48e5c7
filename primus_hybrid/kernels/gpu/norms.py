"""RMSNorm in one pass each way, with the residual sum before it or a gate after it, and its cast to FP8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.fp8 import Cast, with_cast
from primus_hybrid.kernels.gpu.fp8 import cast_arguments, inverse, scale_for
from primus_hybrid.kernels.gpu.tiles import as_rows, share_tiles, sigmoid_of, whole_rows
from primus_hybrid.kernels.shared_gradient import gradient_place


@triton.jit(do_not_specialize=["rows", "steps"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    gate: tl.tensor,
    d_gate: tl.tensor,
    d_out: tl.tensor,
    sums: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    gate_stride: tl.tensor,
    d_gate_stride: tl.tensor,
    eps: tl.tensor,
    narrow: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Writes the norm of `total = x + addend`; or, given `d_out`, the gradient of x plus `addend`."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[None, :, None]
    column = tl.arange(0, triton.next_power_of_2(COLUMNS))[None, None, :]
    channel = head * COLUMNS + column
    gain = tl.load(weight + column, column < COLUMNS, 0).to(tl.float32)
    d_gain = tl.zeros([HEIGHT, triton.next_power_of_2(HEADS), triton.next_power_of_2(COLUMNS)], tl.float32)
    for step in range(steps):
        row = (tl.program_id(0).to(tl.int64) * steps + step) * HEIGHT + tl.arange(0, HEIGHT)[:, None, None]
        at, inside = row * (HEADS * COLUMNS) + channel, (row < rows) & (head < HEADS) & (column < COLUMNS)
        values = tl.load(x + at, inside, 0).to(tl.float32)
        if total is not None:
            # The sum is rounded first, so that the backward pass meets the values that were normalised.
            rounded = (values + tl.load(addend + at, inside, 0).to(tl.float32)).to(total.dtype.element_ty)
            tl.store(total + at, rounded, inside)
            values = rounded.to(tl.float32)
        shrink = tl.rsqrt(tl.sum(values * values, 2, keep_dims=True) * (1 / COLUMNS) + eps)
        unit = values * shrink
        opening = 1.0
        if gate is not None:
            raw = tl.load(gate + row * gate_stride + channel, inside, 0).to(tl.float32)
            sigmoid = sigmoid_of(raw)
            opening = raw * sigmoid if SILU else sigmoid
        if d_out is None:
            out = unit * gain * opening
        else:
            d_product = tl.load(d_out + at, inside, 0).to(tl.float32)
            if gate is not None:
                slope = sigmoid + opening * (1 - sigmoid) if SILU else sigmoid * (1 - sigmoid)
                tl.store(d_gate + row * d_gate_stride + channel, d_product * unit * gain * slope, inside)
            d_scaled = d_product * opening
            d_gain += d_scaled * unit
            d_unit = d_scaled * gain
            out = (d_unit - unit * (tl.sum(d_unit * unit, 2, keep_dims=True) * (1 / COLUMNS))) * shrink
            if addend is not None:
                out += tl.load(addend + at, inside, 0).to(tl.float32)
        stored = out.to(result.dtype.element_ty)
        tl.store(result + at, stored, inside)
        if narrow is not None:
            wide = stored.to(tl.float32)
            scale = scale_for(tl.max(tl.max(tl.abs(wide), 2, keep_dims=True), 1, keep_dims=True), LARGEST)
            tl.store(scales + row, scale, row < rows)
            tl.store(narrow + at, (wide * inverse(scale)).to(narrow.dtype.element_ty), inside)
    if d_out is not None:
        own_sum = tl.sum(tl.sum(d_gain, 0, keep_dims=True), 1, keep_dims=True)
        tl.store(sums + tl.program_id(0).to(tl.int64) * COLUMNS + column, own_sum, column < COLUMNS)


def _launch(
    x: Tensor,
    weight: Tensor,
    eps: float,
    fp8: torch.dtype | None,
    *,
    heads: int = 1,
    silu: bool = False,
    addend: Tensor | None = None,
    total: Tensor | None = None,
    gate: Tensor | None = None,
    d_gate: Tensor | None = None,
    d_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and going backward the weight's gradient. All but the gate and its gradient are contiguous."""
    columns = len(weight)
    rows = x.numel() // (heads * columns)
    (tiles, _), size = whole_rows(rows, triton.next_power_of_2(heads) * triton.next_power_of_2(columns))
    programs, steps = (tiles, 1) if d_out is None else share_tiles(tiles, x.device)
    result, cast = x.new_empty(x.shape), Cast.empty(rows, heads * columns, fp8, x) if fp8 else None
    sums = None if d_out is None else x.new_empty(programs, columns, dtype=torch.float32)
    tensors = x, weight, addend, total, gate, d_gate, d_out, sums, result
    strides = (0 if it is None else it.stride(0) for it in (gate, d_gate))
    settings = *cast_arguments(cast), heads, columns, silu, size["HEIGHT"]
    norm_kernel[(programs,)](*tensors, rows, steps, *strides, eps, *settings, num_warps=size["num_warps"])
    return with_cast(result, cast), None if sums is None else sums.sum(0).to(weight.dtype)


class AddNorm(torch.autograd.Function):
    """`Kernels.add_rms_norm`. With `fp8` it casts the norm for the next product, and the gradient for the last."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, fp8: torch.dtype | None
    ) -> tuple[Tensor, Tensor]:
        x, weight = x.contiguous(), weight.contiguous()
        if addend is None:
            total, out = x, _launch(x, weight, eps, fp8)[0]
        else:
            total = x.new_empty(x.shape)
            out = _launch(x, weight, eps, fp8, addend=addend.contiguous(), total=total)[0]
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.fp8, ctx.adds = eps, fp8, addend is not None
        return out, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_total: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        fp8 = ctx.fp8 if ctx.adds else None
        d_x, d_weight = _launch(total, weight, ctx.eps, fp8, addend=d_total.contiguous(), d_out=d_out.contiguous())
        return d_x, d_x if ctx.adds else None, d_weight, None, None


class NormThenGate(torch.autograd.Function):
    """x and gate [B, S, heads, V] or [..., V]. The gate is read where it lies, and its gradient written in place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, fp8: torch.dtype | None
    ) -> Tensor:
        heads = x.shape[-2] if x.dim() == 4 else 1
        ctx.eps, ctx.kind, ctx.d_gate = eps, {"heads": heads, "silu": silu}, gradient_place(gate)
        x, gate, weight = x.contiguous(), as_rows(gate, heads * len(weight)), weight.contiguous()
        ctx.save_for_backward(x, gate, weight)
        return _launch(x, weight, eps, fp8, gate=gate, **ctx.kind)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        d_gate = ctx.d_gate()
        gradients = {"d_gate": d_gate.view(gate.shape), "d_out": d_out.contiguous()}
        d_x, d_weight = _launch(x, weight, ctx.eps, None, gate=gate, **gradients, **ctx.kind)
        return d_x, d_gate, d_weight, None, None, None
