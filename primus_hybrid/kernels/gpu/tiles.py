"""What our Triton kernels share: each program owns one tile of a [rows, columns] matrix."""

import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 4096


def as_rows(x: Tensor, columns: int) -> Tensor:
    """x as [rows, columns] with adjacent columns; a slice of a wider matrix is not copied."""
    x = x.reshape(-1, columns)
    return x if x.stride(1) == 1 else x.contiguous()


def tiling(rows: int, columns: int, widest: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The launch grid and the tile's size."""
    width = min(triton.next_power_of_2(columns), widest)
    height = max(TILE_ELEMENTS // width, 1)
    return (triton.cdiv(rows, height), triton.cdiv(columns, width)), {"HEIGHT": height, "WIDTH": width}


def whole_rows(rows: int, columns: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The same for a kernel that needs all of a row at once, with as many warps as that takes."""
    grid, size = tiling(rows, columns, widest=triton.next_power_of_2(columns))
    return grid, size | {"num_warps": 8 if size["WIDTH"] <= TILE_ELEMENTS else 16}


@triton.jit
def tile(rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """This program's rows [HEIGHT, 1] in 64 bits, so that offsets cannot wrap, columns [1, WIDTH], and their mask."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row, column, (row < rows) & (column < columns)
