"""The embedding's gradient, added to the fp32 buffer without first being widened."""

import triton
import triton.language as tl
from torch import Tensor

from primus_hybrid.kernels.gpu.tiles import tile, tiling


@triton.jit(do_not_specialize=["rows"])
def add_rows_kernel(
    total: tl.tensor,
    indices: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, columns, HEIGHT, WIDTH)
    values = tl.load(x + row * columns + column, inside, 0).to(tl.float32)
    tl.atomic_add(total + tl.load(indices + row, row < rows, 0) * columns + column, values, inside, sem="relaxed")


def add_rows(total: Tensor, indices: Tensor, x: Tensor) -> None:
    """`total.index_add_(0, indices, x.float())` for a contiguous total and int64 indices."""
    grid, size = tiling(len(x), x.shape[1], widest=256)
    # A copy of the indices is aligned, as a share of a micro-batch's tokens need not be.
    add_rows_kernel[grid](total, indices.clone(), x.contiguous(), *x.shape, **size, num_warps=8)
