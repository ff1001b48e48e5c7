"""A saved tensor, which may lie in many chunks and files, and any run of its values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from primus_hybrid.primus_format.archive import NUMPY_TYPES, Block
from primus_hybrid.run.checkpoints import DamagedCheckpoint

VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Chunk:
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    open: Callable[[], Block]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[Chunk, ...]

    @classmethod
    def whole(cls, name: str, block: Block) -> "StoredTensor":
        return cls(
            name, block.shape, block.storage.dtype, (Chunk((0,) * len(block.shape), block.shape, lambda: block),)
        )

    @classmethod
    def joined(cls, name: str, parts: Sequence["StoredTensor"]) -> "StoredTensor":
        """The rows of each part after those of the one before."""
        rows, chunks = 0, []
        for part in parts:
            if (part.shape[1:], part.dtype) != (parts[0].shape[1:], parts[0].dtype):
                raise DamagedCheckpoint(f"{part.name} does not fit the other parts of {name}.")
            chunks += [replace(chunk, offsets=(chunk.offsets[0] + rows, *chunk.offsets[1:])) for chunk in part.chunks]
            rows += part.shape[0]
        return cls(name, (rows, *parts[0].shape[1:]), parts[0].dtype, tuple(chunks))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def values(self) -> "FlatValues":
        return FlatValues(self, 0, self.size)

    def rows(self, first: int, last: int) -> np.ndarray:
        """A copy of them, in the saved type."""
        result, filled = np.zeros((last - first, *self.shape[1:]), NUMPY_TYPES[self.dtype]), 0
        for chunk in self.chunks:
            top, bottom = max(first, chunk.offsets[0]), min(last, chunk.offsets[0] + chunk.shape[0])
            if top >= bottom or not math.prod(chunk.shape):
                continue
            block = chunk.open()
            columns = [slice(at, at + size) for at, size in zip(chunk.offsets[1:], chunk.shape[1:], strict=True)]
            target = result[top - first : bottom - first, *columns]
            if (block.shape, block.storage.dtype, target.shape[1:]) != (chunk.shape, self.dtype, chunk.shape[1:]):
                raise DamagedCheckpoint(f"{block.storage.path} does not hold {self.name} as .metadata describes it.")
            target[...] = block.mapped()[top - chunk.offsets[0] : bottom - chunk.offsets[0]]
            filled += target.size
        if filled != result.size:
            raise DamagedCheckpoint(f"The checkpoint lacks a part of {self.name}. Copy Primus's whole folder.")
        return result


@dataclass(frozen=True)
class FlatValues:
    """`size` values from `start` in a flattened tensor."""

    tensor: StoredTensor
    start: int
    size: int

    def part(self, start: int, size: int) -> "FlatValues":
        return FlatValues(self.tensor, self.start + start, size)

    def _saved(self) -> np.ndarray:
        row_size = math.prod(self.tensor.shape[1:])
        first, skipped = divmod(self.start, row_size)
        rows = self.tensor.rows(first, math.ceil((self.start + self.size) / row_size))
        return rows.reshape(-1)[skipped : skipped + self.size]

    def read(self) -> np.ndarray:
        """In fp32."""
        if self.tensor.dtype == "bfloat16":
            return np.left_shift(self._saved(), 16, dtype=np.uint32).view(np.float32)
        return self._saved().astype(np.float32, copy=False)

    def rounds_to(self, weight: "FlatValues") -> bool:
        """Whether these fp32 masters, rounded to the weight's type, are the weight bit for bit."""
        for start in range(0, self.size, VALUES_AT_ONCE):
            size = min(VALUES_AT_ONCE, self.size - start)
            rounded = _rounded(self.part(start, size).read(), weight.tensor.dtype)
            if not np.array_equal(rounded, weight.part(start, size)._saved()):
                return False
        return True


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """bf16 is the upper half of fp32. A tie goes to the even one. `values` are used up."""
    if dtype != "bfloat16":
        return values.astype(NUMPY_TYPES[dtype], copy=False)
    bits = values.view(np.uint32)
    bits += 0x7FFF + ((bits >> 16) & 1)
    return bits >> 16
