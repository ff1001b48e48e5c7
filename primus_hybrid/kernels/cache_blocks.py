"""Keeping a CPU's work in its cache. A pass over a tensor in memory takes several times as long as its arithmetic."""

from collections.abc import Iterable

import torch
from torch import Tensor

BLOCK_VALUES = 2**18
"""Of all tensors together, for each thread. In fp32 that is about a core's second-level cache."""
_LINE_BYTES, _PAGE_BYTES = 64, 4096


def blocks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """The same rows of each tensor, a few at a time, so that a chain of pointwise passes reads memory once."""
    values = sum(x.numel() for x in tensors)
    room = BLOCK_VALUES * torch.get_num_threads()
    if values <= room or not tensors[0].is_cpu:
        return [tensors]
    rows = max(len(tensors[0]) * room // values, torch.get_num_threads())
    return zip(*(x.split(rows) for x in tensors), strict=True)


def spread_width(like: Tensor, columns: int) -> int:
    """The row stride for a matrix that a product reads by columns. Rows whole pages apart share their cache sets."""
    if like.is_cpu and columns * like.itemsize % _PAGE_BYTES == 0:
        return columns + _LINE_BYTES // like.itemsize
    return columns
