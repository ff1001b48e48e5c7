"""Megatron's indexed format: `.bin` holds the tokens and `.idx` says where sequences and documents start.

The reader and the writer are ours. Megatron-Core's reader holds three descriptors for each shard, its writer keeps the
whole index in Python lists, and both need torch, whose import takes longer than preparing a small corpus.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from primus_hybrid.bucket import Location
from primus_hybrid.data.checksums import BLOCK_BYTES, CHECKSUM_SUFFIX, BlockCheck, blocks_of, write_checksums
from primus_hybrid.data.mapped import array_in, open_table, open_tokens
from primus_hybrid.data.memo import cache_folder, digest
from primus_hybrid.data.ranges import at_once, patiently
from primus_hybrid.data.storage import (
    Place,
    is_file,
    is_folder,
    is_there,
    move_into_place,
    place_of,
    read_bytes,
    remove,
    sha256_of,
    size_of,
)
from primus_hybrid.errors import UserError
from primus_hybrid.scratch import scratch_beside

FORMAT_VERSION = 2
SIDECAR_SUFFIX, SKIPPED_SUFFIX = ".meta.json", ".skipped.log"
COMPANIONS = (SIDECAR_SUFFIX, SKIPPED_SUFFIX, CHECKSUM_SUFFIX)
PARTS_LOCK = ".parts.lock"
TOKENIZER_COPY = re.compile(r"tokenizer-[0-9a-f]{16}\b")
"""The folder beside prepared data that holds its tokenizer."""

MOST_SOUND_BLOCKS = 256
"""Of an index, so many are remembered as checked."""

_SUFFIXES = {
    "skipped": SKIPPED_SUFFIX,
    "sidecar": SIDECAR_SUFFIX,
    "checksums": CHECKSUM_SUFFIX,
    "bin": ".bin",
    "idx": ".idx",
}
"""Of the files in a writer's scratch folder, in the order in which they move into place."""
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"], start=1))


def with_suffix[Prefix: (Path, Location, Place)](prefix: Prefix, suffix: str) -> Prefix:
    """Unlike `Path.with_suffix`, keeps the dots that a prefix may hold."""
    return prefix.parent / (prefix.name + suffix)


def as_prefix(name: str | Place) -> Place:
    path = place_of(name)
    return path.parent / path.name.removesuffix(path.suffix) if path.suffix in (".bin", ".idx") else path


def read_sidecar(prefix: Place) -> dict | None:
    """What `prepare` noted about these files, or None for files that another tool wrote."""
    path = with_suffix(prefix, SIDECAR_SUFFIX)
    try:
        sidecar = json.loads(read_bytes(path))
        version = sidecar["format_version"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it, or prepare the corpus again.") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{path} has format version {version}, newer than this release reads. Upgrade.")
    return sidecar


def recorded_tokenizer(prefix: Place, sidecar: dict) -> str | None:
    """The copy beside the data, or else the name that `prepare` was given."""
    if sidecar.get("tokenizer_copy") and is_folder(copy := prefix.parent / sidecar["tokenizer_copy"]):
        return str(copy)
    return sidecar.get("tokenizer")


def _first_at_least(value: int, key: Callable[[int], int], count: int, total: int) -> int:
    """`bisect_left` over `count` keys that rise about evenly to `total`.

    It looks only near the answer, because in a bucket each other part of the index would take a request.
    """
    guess = min(value * count // total, count)
    for _ in range(2):
        guess = min(max(guess + (value - key(guess)) * count // total, 0), count)
    low, high, reach = guess, guess, 1
    while low > 0 and key(low - 1) >= value:
        low, high, reach = max(low - reach, 0), low - 1, 2 * reach
    while high < count and key(high) < value:
        low, high, reach = high + 1, min(high + reach, count), 2 * reach
    return bisect_left(range(count), value, low, high, key=key)


class IndexedReader:
    """Loads nothing that grows with the data. On a disk, it holds three descriptors for as long as it lives."""

    def __init__(self, prefix: Place, is_trusted: bool = False) -> None:
        self.path, index_file = with_suffix(prefix, ".bin"), with_suffix(prefix, ".idx")
        self.map: Callable = at_once if isinstance(prefix, Location) else map
        """For many small reads."""
        try:
            for path in (self.path, index_file):
                if not size_of(path):
                    raise UserError(f"{path} is empty. Copy or prepare the data again.")
            self._index, self._tokens = open_table(index_file), open_tokens(self.path)
            self._read_index()
            self.num_tokens = self._count_tokens()
            self._check = BlockCheck(prefix, len(self._index), self.num_tokens * self._dtype.itemsize, is_trusted)
        except (ValueError, KeyError, OverflowError, struct.error) as error:
            raise UserError(f"{index_file} is cut short or is no Megatron index. Copy or prepare it again.") from error
        except FileNotFoundError as error:
            raise UserError(
                f"{error.filename} is missing. Indexed data needs both its .bin and its .idx; prepare it again."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot read {error.filename or index_file}: {error.strerror}.") from error
        self.num_documents = len(self._boundaries) - 1
        self._sound_index_blocks: set[int] = set()

    def _read_index(self) -> None:
        magic, version, code, sequences, boundaries = _HEADER.unpack(self._index[: _HEADER.size])
        if (magic, version) != (_MAGIC, 1):
            raise ValueError
        self._dtype = np.dtype(_DTYPES[code])
        self._pointers_at, self._boundaries_at = _HEADER.size + 4 * sequences, _HEADER.size + 12 * sequences
        self._lengths = array_in(self._index, "<i4", sequences, _HEADER.size)
        self._pointers = array_in(self._index, "<i8", sequences, self._pointers_at)
        self._boundaries = array_in(self._index, "<i8", boundaries, self._boundaries_at)
        if sequences and boundaries > 1 and not self._boundaries[-1]:  # Its end was never written.
            raise ValueError

    def _check_index(self, start: int, size: int) -> None:
        numbers = blocks_of(start, start + size)
        if not self._sound_index_blocks.issuperset(numbers):
            self._check_blocks(".idx", numbers, self._index[numbers.start * BLOCK_BYTES : numbers.stop * BLOCK_BYTES])
            if len(self._sound_index_blocks) > MOST_SOUND_BLOCKS:
                self._sound_index_blocks.clear()
            self._sound_index_blocks.update(numbers)

    def _check_blocks(self, ending: Literal[".idx", ".bin"], numbers: range, data: bytes) -> None:
        for at, number in enumerate(numbers):
            self._check.require_sound(ending, number, data[at * BLOCK_BYTES : (at + 1) * BLOCK_BYTES])

    def _count_tokens(self) -> int:
        if not len(self._lengths):
            raise UserError(f"The index of {self.path} lists no documents. Prepare the corpus again.")
        size = len(self._tokens)
        expected = int(self._pointers[-1]) + int(self._lengths[-1]) * self._dtype.itemsize
        if size != expected:
            cause = "is truncated" if size < expected else "does not belong to its .idx"
            raise UserError(
                f"{self.path} {cause}: it has {size:,} bytes and the index expects {expected:,}. "
                "Copy or prepare it again."
            )
        return size // self._dtype.itemsize

    def _read(self, first: int, count: int) -> bytes:
        size = self._dtype.itemsize
        data = self._tokens[first * size : (first + count) * size]
        if len(data) < count * size:
            raise UserError(f"{self.path} has been cut short since the run began. Restore it.")
        return data

    def tokens(self, first: int, count: int) -> np.ndarray:
        """Reads and checks the whole blocks that hold them."""
        block_tokens = BLOCK_BYTES // self._dtype.itemsize
        numbers = blocks_of(first * self._dtype.itemsize, (first + count) * self._dtype.itemsize)
        start, stop = numbers.start * block_tokens, min(numbers.stop * block_tokens, self.num_tokens)
        data = self._read(start, stop - start)
        self._check_blocks(".bin", numbers, data)
        return np.frombuffer(data, self._dtype)[first - start : first - start + count].astype(np.int64)

    def peek(self, firsts: Iterable[int], count: int) -> np.ndarray:
        """`count` tokens from each of these positions, or up to the shard's end, end to end. They are not checked."""
        data = b"".join(self.map(lambda first: self._read(first, min(count, self.num_tokens - first)), firsts))
        return np.frombuffer(data, self._dtype).astype(np.int64)

    def document_start(self, document: int) -> int:
        if document < self.num_documents:
            self._check_index(self._boundaries_at + 8 * document, 8)
            self._check_index(self._pointers_at + 8 * int(self._boundaries[document]), 8)
        return self._unchecked_start(document)

    def _unchecked_start(self, document: int) -> int:
        sequence = self._boundaries[document] if document < self.num_documents else -1
        if not 0 <= sequence < len(self._pointers):
            return self.num_tokens
        return int(self._pointers[sequence]) // self._dtype.itemsize

    def _first_from(self, position: int, start_of: Callable[[int], int]) -> int:
        return _first_at_least(position, start_of, self.num_documents, self.num_tokens)

    def document_starts(self, first: int, count: int) -> list[int]:
        low = high = self._first_from(first, self._unchecked_start)
        while high < self.num_documents and self._unchecked_start(high) < first + count:
            high += 1
        # A search that damage has led astray ends beside that damage, so the neighbours are checked too.
        starts = map(self.document_start, range(max(low - 1, 0), high + 1))
        return [start for start in starts if first <= start < first + count]

    def document_at(self, position: int) -> int:
        """Counted from 1."""
        return self._first_from(position + 1, self.document_start)

    def stretches(self, document: int) -> np.ndarray | None:
        """Of a conversation, the lengths of its first prompt, its first reply, and so on. None for plain text."""
        lengths = self._lengths[self._boundaries[document] : self._boundaries[document + 1]]
        return lengths[1:] if len(lengths) > 3 and not lengths[0] else None

    def document_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each document's first token, its length, and its first prompt's length, or -1 for plain text."""
        self._check_index(0, len(self._index))
        boundaries = self._boundaries[:]
        edges = np.append(self._pointers[:] // self._dtype.itemsize, self.num_tokens)[boundaries]
        lengths, firsts = np.append(self._lengths[:], [0, 0]), boundaries[:-1]
        is_conversation = (np.diff(boundaries) > 3) & (lengths[firsts] == 0)
        return edges[:-1], np.diff(edges), np.where(is_conversation, lengths[firsts + 1], -1)

    def lengths_digest(self) -> str:
        return hashlib.sha256(self._lengths[:].data).hexdigest()


class IndexedWriter:
    """Appends sequences in a scratch folder; `commit` moves the finished files to the prefix."""

    def __init__(self, scratch: Path, files: contextlib.ExitStack, vocab_size: int) -> None:
        self.dtype = np.dtype(np.uint16 if vocab_size <= 2**16 else np.int32)
        self.num_tokens = self.num_sequences = self.num_documents = 0
        self._scratch = scratch
        self._tokens: BinaryIO = files.enter_context((scratch / "bin").open("wb"))
        self._lengths, self._pointers, self._boundaries = (
            files.enter_context((scratch / name).open("w+b")) for name in ("lengths", "pointers", "boundaries")
        )
        self._boundaries.write(np.int64(0).tobytes())
        self.skipped = files.enter_context((scratch / "skipped").open("w", encoding="utf-8", errors="backslashreplace"))

    def add(self, tokens: np.ndarray, lengths: np.ndarray, ends_document: np.ndarray) -> None:
        """Adds sequences that lie end to end in `tokens`."""
        starts = self.num_tokens + np.cumsum(lengths, dtype=np.int64) - lengths
        boundaries = self.num_sequences + 1 + np.flatnonzero(ends_document)
        self._tokens.write(tokens.astype(self.dtype, copy=False).data)
        self._lengths.write(lengths.astype(np.int32).data)
        self._pointers.write((starts * self.dtype.itemsize).data)
        self._boundaries.write(boundaries.astype(np.int64).data)
        self.num_tokens += len(tokens)
        self.num_sequences += len(lengths)
        self.num_documents += len(boundaries)

    def commit(self, prefix: Place, sidecar: dict, may_differ: bool = True) -> None:
        """Unless they `may_differ`, the files at the prefix are replaced only by the same tokens and index."""
        with (self._scratch / "idx").open("wb") as index:
            code = next(code for code, name in _DTYPES.items() if name == self.dtype.name)
            index.write(_HEADER.pack(_MAGIC, 1, code, self.num_sequences, self.num_documents + 1))
            for part in (self._lengths, self._pointers, self._boundaries):
                part.seek(0)
                shutil.copyfileobj(part, index)
            for file in (index, self._tokens):
                file.flush()
                os.fsync(file.fileno())
        if not may_differ and not all(self._is_unchanged(prefix, name) for name in ("bin", "idx")):
            raise UserError(
                f"{prefix}.bin exists, and its inputs now give other tokens or masks. A run that trains on it needs it "
                "as it is. Choose another --out, or add --overwrite."
            )
        write_checksums([self._scratch / "idx", self._scratch / "bin"], self._scratch / "checksums")
        (self._scratch / "sidecar").write_text(json.dumps(sidecar, indent=2) + "\n")
        self.skipped.close()
        # An upload may change the ETag, which would end a run that reads the object. So the same bytes stay.
        kept = []
        if isinstance(prefix, Location) and self._is_there(prefix, "idx") and self._is_there(prefix, "bin"):
            kept = ["idx", "bin", "checksums"] if self._is_there(prefix, "checksums") else ["idx", "bin"]
        patiently(lambda: self._move_files(prefix, [name for name in _SUFFIXES if name not in kept]))

    def _move_files(self, prefix: Place, names: list[str]) -> None:
        if "idx" in names:
            # The index goes first and comes back last: no moment shows an index beside tokens that are not its own.
            remove(with_suffix(prefix, ".idx"))
        for name in names:
            file = with_suffix(prefix, _SUFFIXES[name])
            if self._has_content(name):
                move_into_place(self._scratch / name, file)
            else:
                remove(file)

    def _has_content(self, name: str) -> bool:
        if name == "skipped":
            return (self._scratch / name).stat().st_size > 0
        return name == "sidecar" or self.num_documents > 0

    def _is_there(self, prefix: Place, name: str) -> bool:
        earlier, own = with_suffix(prefix, _SUFFIXES[name]), self._scratch / name
        return is_file(earlier) and size_of(earlier) == size_of(own) and sha256_of(earlier) == sha256_of(own)

    def _is_unchanged(self, prefix: Place, name: str) -> bool:
        return not is_there(with_suffix(prefix, _SUFFIXES[name])) or self._is_there(prefix, name)


def scratch_for(result: Place) -> contextlib.AbstractContextManager[Path]:
    """What goes to a bucket is first written in the cache."""
    return scratch_beside(result if isinstance(result, Path) else cache_folder(None) / "uploads" / digest(str(result)))


@contextlib.contextmanager
def indexed_writer(prefix: Place, vocab_size: int) -> Iterator[IndexedWriter]:
    with scratch_for(prefix) as scratch, contextlib.ExitStack() as files:
        yield IndexedWriter(scratch, files, vocab_size)
