"""FP8 on a GPU: the casts in Triton, and the products by `torch._scaled_mm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from primus_hybrid.compat.scaled_mm import scaled_mm
from primus_hybrid.kernels.fp8 import SMALLEST_SCALE, Cast, EmulatedFp8
from primus_hybrid.kernels.gpu.tiles import as_rows, tile, whole_rows
from primus_hybrid.shapes.base import FP8_ALIGNMENT

FLOOR = tl.constexpr(SMALLEST_SCALE)
SQUARE = 64


def cast_arguments(cast: Cast | None) -> tuple[Tensor | None, Tensor | None, float | None]:
    """What a kernel that can cast its result takes as `narrow`, `scales` and `LARGEST`."""
    return (cast.values, cast.scales, torch.finfo(cast.values.dtype).max) if cast else (None, None, None)


@triton.jit
def inverse(power: tl.tensor) -> tl.tensor:
    """Of a power of two, exactly: a GPU's division is approximate."""
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The smallest power of two that brings `peak` down to `LARGEST`."""
    bits = tl.maximum(peak * (1 / LARGEST), FLOOR).to(tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def cast_rows_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    columns: tl.constexpr,
    narrow: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    values = tl.load(x + row * stride + column, inside, 0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(values), 1)[:, None], LARGEST)
    tl.store(scales + row, scale, row < rows)
    tl.store(narrow + row * columns + column, (values * inverse(scale)).to(narrow.dtype.element_ty), inside)


@triton.jit
def transpose_kernel(
    narrow: tl.tensor,
    scales: tl.tensor,
    common_scale: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    columns: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, columns, SIDE, SIDE)
    values = tl.where(inside, tl.load(narrow + row * columns + column, inside).to(tl.float32), 0.0)
    values *= tl.load(scales + row, row < rows, 0) * inverse(tl.load(common_scale))
    at = column.to(tl.int64) * padded_rows + row
    tl.store(result + at, values.to(result.dtype.element_ty), (row < padded_rows) & (column < columns))


class TritonFp8(EmulatedFp8):
    def rows(self, x: Tensor, dtype: torch.dtype) -> Cast:
        x = as_rows(x, x.shape[1])
        cast, (grid, size) = Cast.empty(len(x), x.shape[1], dtype, x), whole_rows(*x.shape)
        cast_rows_kernel[grid](x, len(x), x.stride(0), x.shape[1], *cast_arguments(cast), **size)
        return cast

    def transposed(self, cast: Cast) -> Cast:
        rows, columns = cast.values.shape
        padded = rows + -rows % FP8_ALIGNMENT
        result = Cast(cast.values.new_empty(columns, padded), cast.scales.amax(0, keepdim=True))
        grid = triton.cdiv(padded, SQUARE), triton.cdiv(columns, SQUARE)
        transpose_kernel[grid](cast.values, cast.scales, result.scales, result.values, rows, padded, columns, SQUARE)
        return result

    def product(self, left: Cast, right: Cast, dtype: torch.dtype, fast: bool = False) -> Tensor:
        return scaled_mm(left.values, left.scales, right.values, right.scales, dtype, fast)
