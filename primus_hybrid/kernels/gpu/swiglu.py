"""SwiGLU in one pass each way, reading and writing the fused [gate, up] matrix as it lies."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.gpu.tiles import tile, tiling


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    x: tl.tensor,
    d_out: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the output, or the gradient of x if there is a `d_out`."""
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    narrow, wide = row * columns + column, row * 2 * columns + column
    gate = tl.load(x + wide, inside, 0).to(tl.float32)
    up = tl.load(x + wide + columns, inside, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    opening = gate * sigmoid
    opening_slope = sigmoid + opening * (1 - sigmoid)
    up_slope = 1.0
    if LIMIT is not None:
        opening_slope = tl.where(opening > LIMIT, 0.0, opening_slope)
        up_slope = tl.where(tl.abs(up) > LIMIT, 0.0, 1.0)
        opening = tl.where(opening > LIMIT, LIMIT, opening)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if d_out is None:
        tl.store(result + narrow, opening * up, inside)
    else:
        d_product = tl.load(d_out + narrow, inside, 0).to(tl.float32)
        tl.store(result + wide, d_product * up * opening_slope, inside)
        tl.store(result + wide + columns, d_product * opening * up_slope, inside)


def _launch(x: Tensor, d_out: Tensor | None, result: Tensor, limit: float | None) -> Tensor:
    rows, columns = x.shape[:-1].numel(), x.shape[-1] // 2
    if rows:  # A rank's experts may get no tokens.
        grid, size = tiling(rows, columns, widest=256)
        swiglu_kernel[grid](x, d_out, result, rows, columns, limit, **size, num_warps=8)
    return result


class SwiGLU(torch.autograd.Function):
    """x is contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, limit: float | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.limit = None if limit is None else float(limit)
        return _launch(x, None, x.new_empty(*x.shape[:-1], x.shape[-1] // 2), ctx.limit)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return _launch(x, d_out.contiguous(), x.new_empty(x.shape), ctx.limit), None
