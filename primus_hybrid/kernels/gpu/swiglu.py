"""SwiGLU in one pass each way, reading and writing the fused [gate, up] matrix as it lies."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.fp8 import Cast, with_cast
from primus_hybrid.kernels.gpu.fp8 import cast_arguments, inverse, scale_for
from primus_hybrid.kernels.gpu.tiles import sigmoid_of, tile, tiling, whole_rows


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    x: tl.tensor,
    d_out: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    LIMIT: tl.constexpr,
    narrow: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the output, or the gradient of x if there is a `d_out`, and its cast if there is a `narrow`."""
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    single, double = row * columns + column, row * 2 * columns + column
    gate = tl.load(x + double, inside, 0).to(tl.float32)
    up = tl.load(x + double + columns, inside, 0).to(tl.float32)
    sigmoid = sigmoid_of(gate)
    opening = gate * sigmoid
    opening_slope = sigmoid + opening * (1 - sigmoid)
    up_slope = 1.0
    if LIMIT is not None:
        opening_slope = tl.where(opening > LIMIT, 0.0, opening_slope)
        up_slope = tl.where(tl.abs(up) > LIMIT, 0.0, 1.0)
        opening = tl.where(opening > LIMIT, LIMIT, opening)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if d_out is None:
        at, first = single, (opening * up).to(result.dtype.element_ty)
        peaks = tl.abs(first.to(tl.float32))
    else:
        d_product = tl.load(d_out + single, inside, 0).to(tl.float32)
        at, first = double, (d_product * up * opening_slope).to(result.dtype.element_ty)
        second = (d_product * opening * up_slope).to(result.dtype.element_ty)
        tl.store(result + at + columns, second, inside)
        peaks = tl.maximum(tl.abs(first.to(tl.float32)), tl.abs(second.to(tl.float32)))
    tl.store(result + at, first, inside)
    if narrow is not None:
        scale = scale_for(tl.max(peaks, 1)[:, None], LARGEST)
        tl.store(scales + row, scale, row < rows)
        tl.store(narrow + at, (first.to(tl.float32) * inverse(scale)).to(narrow.dtype.element_ty), inside)
        if d_out is not None:
            scaled = second.to(tl.float32) * inverse(scale)
            tl.store(narrow + at + columns, scaled.to(narrow.dtype.element_ty), inside)


def _launch(x: Tensor, d_out: Tensor | None, result: Tensor, limit: float | None, fp8: torch.dtype | None) -> Tensor:
    rows, columns = x.shape[:-1].numel(), x.shape[-1] // 2
    if not rows:  # A rank's experts may get no tokens.
        return result
    cast = Cast.empty(rows, result.shape[-1], fp8, x) if fp8 else None
    grid, size = whole_rows(rows, columns) if cast else tiling(rows, columns, widest=256)
    swiglu_kernel[grid](x, d_out, result, rows, columns, limit, *cast_arguments(cast), **{"num_warps": 8} | size)
    return with_cast(result, cast)


class FusedSwiGLU(torch.autograd.Function):
    """x is contiguous. With `fp8`, the output and the gradient come with their casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float | None, fp8: torch.dtype | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = None if limit is None else float(limit), fp8
        return _launch(x, None, x.new_empty(*x.shape[:-1], x.shape[-1] // 2), *ctx.settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        return _launch(x, d_out.contiguous(), x.new_empty(x.shape), *ctx.settings), None, None
