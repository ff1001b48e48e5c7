"""A shard's files, read at any place and never loaded whole."""

import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from primus_hybrid.data.ranges import ObjectBytes, PageCache
from primus_hybrid.data.storage import Place, object_stat

# Apart, because tokens are seldom read twice and would push the tables out.
_TABLE_PAGES = PageCache(page_bytes=64 << 10, total_bytes=256 << 20)
_TOKEN_PAGES = PageCache(page_bytes=16 << 10, total_bytes=16 << 20)


class FileBytes:
    """Unlike a mapped file, it gives fewer bytes and no SIGBUS if the file is cut short."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size

    def __getitem__(self, part: slice) -> bytes:
        return os.pread(self._descriptor, part.stop - part.start, part.start)


class ObjectArray:
    """A row of integers in an object. It takes a number or a slice, as NumPy does."""

    def __init__(self, content: ObjectBytes, dtype: np.dtype, count: int, offset: int) -> None:
        if offset + count * dtype.itemsize > len(content):
            raise ValueError("The object is too short for the array.")
        self._content, self._dtype = content, dtype
        self._offsets = range(offset, offset + count * dtype.itemsize, dtype.itemsize)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int | slice) -> Any:
        at = self._offsets[index]
        if isinstance(at, range):
            return np.frombuffer(self._content[at.start : at.stop], self._dtype)
        return int.from_bytes(self._content[at : at + self._dtype.itemsize], "little", signed=self._dtype.kind == "i")


def open_tokens(file: Place) -> FileBytes | ObjectBytes:
    return FileBytes(file) if isinstance(file, Path) else ObjectBytes(file, object_stat(file), _TOKEN_PAGES)


def open_table(file: Place) -> mmap.mmap | ObjectBytes:
    if not isinstance(file, Path):
        return ObjectBytes(file, object_stat(file), _TABLE_PAGES)
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def array_in(table: mmap.mmap | ObjectBytes, dtype: str, count: int, offset: int) -> np.ndarray | ObjectArray:
    if isinstance(table, ObjectBytes):
        return ObjectArray(table, np.dtype(dtype), count, offset)
    return np.frombuffer(table, dtype, count, offset)
