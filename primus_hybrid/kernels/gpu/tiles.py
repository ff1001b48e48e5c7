"""What our Triton kernels share: each program owns one tile of a [rows, columns] matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from primus_hybrid.compat.fla_quirks import WARP_SIZE, processors

TILE_ELEMENTS = 4096
THREADS = 256
"""Of a program that walks along the tokens. Its registers are few enough only if its tile is made for that number."""
WALKING_WARPS = THREADS // WARP_SIZE
PROGRAMS_PER_PROCESSOR = 2
"""Where each program ends with a sum for the weights. So many fit at once, and none is left to run alone at the end."""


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


def walking_tile(columns: int) -> dict[str, int]:
    """Whole rows, of which a thread has 8 values: few enough to keep several sums for each in registers."""
    width = triton.next_power_of_2(columns)
    warps = min(max(WALKING_WARPS, width // (8 * WARP_SIZE)), 16)
    return {"HEIGHT": max(8 * THREADS // width, 1), "WIDTH": width, "num_warps": warps}


def share_tiles(tiles: int, device: torch.device, across: int = 1) -> tuple[int, int]:
    """How many programs share a column of tiles, and how many tiles each takes. The grid has `across` such columns."""
    steps = triton.cdiv(tiles, max(PROGRAMS_PER_PROCESSOR * processors(device) // across, 1))
    return triton.cdiv(tiles, steps), steps


@triton.jit
def tile(rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """This program's rows [HEIGHT, 1] in 64 bits, so that offsets cannot wrap, columns [1, WIDTH], and their mask."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def sigmoid_of(x: tl.tensor) -> tl.tensor:
    """`tl.sigmoid` divides, which takes about ten instructions on AMD's GPUs. This takes two in their place."""
    root = tl.rsqrt(1 + tl.exp(-x))
    return root * root
