"""Megatron's indexed format: `.bin` holds the tokens and `.idx` says where sequences and documents start.

Megatron-Core reads it for us. The writer is ours because theirs keeps the whole index in Python lists and needs
torch, whose import takes longer than preparing a small corpus.
"""

import contextlib
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from primus_hybrid.errors import UserError

FORMAT_VERSION = 1
SIDECAR_SUFFIX = ".meta.json"

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_MAGIC = b"MMIDIDX\0\0"
_DTYPE_CODES = {"uint16": 8, "int32": 4}


def with_suffix(prefix: Path, suffix: str) -> Path:
    """Unlike `Path.with_suffix`, keeps the dots that a prefix may hold."""
    return prefix.with_name(prefix.name + suffix)


def as_prefix(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path.with_suffix("") if path.suffix in (".bin", ".idx") else path


def read_sidecar(prefix: Path) -> dict | None:
    """What `prepare` noted about these files, or None for files that another tool wrote."""
    path = with_suffix(prefix, SIDECAR_SUFFIX)
    if not path.exists():
        return None
    try:
        sidecar = json.loads(path.read_text(encoding="utf-8"))
        version = sidecar["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it, or prepare the corpus again.") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    return sidecar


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

    def commit(self, prefix: Path, sidecar: dict) -> None:
        with (self._scratch / "idx").open("wb") as index:
            code = _DTYPE_CODES[self.dtype.name]
            index.write(_HEADER.pack(_MAGIC, 1, code, self.num_sequences, self.num_documents + 1))
            for part in (self._lengths, self._pointers, self._boundaries):
                part.seek(0)
                shutil.copyfileobj(part, index)
            for file in (index, self._tokens):
                file.flush()
                os.fsync(file.fileno())
        (self._scratch / "sidecar").write_text(json.dumps(sidecar, indent=2) + "\n")
        # The index goes first and comes back last: no moment shows an index beside tokens that are not its own.
        with_suffix(prefix, ".idx").unlink(missing_ok=True)
        for name, suffix in (("sidecar", SIDECAR_SUFFIX), ("bin", ".bin"), ("idx", ".idx")):
            (self._scratch / name).replace(with_suffix(prefix, suffix))


@contextlib.contextmanager
def indexed_writer(prefix: Path, vocab_size: int) -> Iterator[IndexedWriter]:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{prefix.name}.partial-", dir=prefix.parent) as scratch,
        contextlib.ExitStack() as files,
    ):
        yield IndexedWriter(Path(scratch), files, vocab_size)
