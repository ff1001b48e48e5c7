"""Finds the damage that leaves a shard's files their size, such as the zeros of a download that was cut off.

`PREFIX.crc32` holds a CRC-32 for each block of the `.idx`, and then for each block of the `.bin`. A block is checked
when it is read, so a start does not wait for the whole corpus.
"""

import math
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from primus_hybrid.data.mapped import ObjectArray, array_in, open_table
from primus_hybrid.data.storage import Place, is_there, size_of
from primus_hybrid.errors import UserError

CHECKSUM_SUFFIX = ".crc32"
BLOCK_BYTES = 2**14
_CHECKSUM = np.dtype("<u4")
_HOLE = bytes(2**12)
"""The smallest part of a file that a file system leaves unwritten. Text has no such run of the id 0."""


def write_checksums(files: Iterable[Path], out: Path) -> None:
    with out.open("wb") as checksums:
        for path in files:
            with path.open("rb") as file:
                while block := file.read(BLOCK_BYTES):
                    checksums.write(zlib.crc32(block).to_bytes(_CHECKSUM.itemsize, "little"))
        checksums.flush()
        os.fsync(checksums.fileno())


def blocks_of(start: int, stop: int) -> range:
    """The blocks that hold these bytes of a file."""
    return range(start // BLOCK_BYTES, math.ceil(stop / BLOCK_BYTES))


class BlockCheck:
    """A shard without checksums is checked for holes alone, and not even for those if it is trusted."""

    def __init__(self, prefix: Place, index_bytes: int, token_bytes: int, is_trusted: bool) -> None:
        self._prefix, self._is_trusted = prefix, is_trusted
        self._path = prefix.parent / f"{prefix.name}{CHECKSUM_SUFFIX}"
        self._checksums: dict[str, np.ndarray | ObjectArray] = {}
        if not is_there(self._path):
            return
        index_blocks, token_blocks = len(blocks_of(0, index_bytes)), len(blocks_of(0, token_bytes))
        if size_of(self._path) != (index_blocks + token_blocks) * _CHECKSUM.itemsize:
            raise UserError(f"{self._path} is cut short, or belongs to other tokens. Copy it again, or delete it.")
        table = open_table(self._path)
        self._checksums = {
            ".idx": array_in(table, _CHECKSUM.str, index_blocks, 0),
            ".bin": array_in(table, _CHECKSUM.str, token_blocks, index_blocks * _CHECKSUM.itemsize),
        }

    def require_sound(self, ending: Literal[".idx", ".bin"], number: int, block: bytes) -> None:
        if self._checksums:
            if zlib.crc32(block) != self._checksums[ending][number]:
                raise UserError(
                    f"{self._prefix}{ending} is damaged near byte {number * BLOCK_BYTES:,}: it does not match "
                    f"{self._path}. Copy or prepare the data again. If you changed it on purpose, delete that file."
                )
        elif not self._is_trusted and _HOLE in block:
            raise UserError(
                f"{self._prefix}{ending} seems damaged near byte {number * BLOCK_BYTES:,}: it holds thousands of zeros "
                "in a row, as after a copy that was cut off. Copy it again. If it is sound, give trust_shards=true."
            )
