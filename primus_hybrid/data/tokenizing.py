"""Turns stretches of corpus files into one indexed shard, streaming and on all cores."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from primus_hybrid.data.corpus import Piece, Reader, Stretch
from primus_hybrid.data.indexed import FORMAT_VERSION, indexed_writer
from primus_hybrid.data.tokenizer import BYTES, Tokenizer
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.scratch import scratch_beside

BATCH_CHARS_PER_CORE = 2**19
# A short record costs memory and time beyond its characters.
PIECE_OVERHEAD_CHARS = 64
# While one batch is turned into arrays under the GIL, the cores tokenize the other.
BATCHES_IN_FLIGHT = 2
SEAM_CHARS = 256


@dataclass(frozen=True)
class Reading:
    """All but the files that decides the tokens."""

    tokenizer: Tokenizer
    text_field: str = "text"
    skip_bad_records: bool = False
    is_released: bool = False
    """Gives the ids of format 1, which parted a long text without asking the tokenizer."""

    @property
    def facts(self) -> dict:
        """What a sidecar says of it."""
        tokenizer = self.tokenizer
        return {
            "format_version": 1 if self.is_released else FORMAT_VERSION,
            "tokenizer": tokenizer.name,
            "tokenizer_fingerprint": tokenizer.fingerprint_1 if self.is_released else tokenizer.fingerprint,
            "vocab_size": tokenizer.vocab_size,
            "text_field": self.text_field,
        }

    @cached_property
    def _copy_name(self) -> str:
        return "tokenizer-" + hashlib.sha256(json.dumps(self.tokenizer.files()).encode()).hexdigest()[:16]

    def keep_tokenizer(self, folder: Path) -> str | None:
        """Gives the name of the copy, which all data in the folder that has this tokenizer shares."""
        if self.tokenizer.fingerprint == BYTES and not self.tokenizer.settings:
            return None
        if not (copy := folder / self._copy_name).exists():
            with scratch_beside(copy) as scratch:
                self.tokenizer.save(scratch / "result")
                try:
                    (scratch / "result").rename(copy)
                except OSError:
                    if not copy.exists():  # Otherwise another job was first.
                        raise
        return copy.name


class _Part(NamedTuple):
    text: str
    ends_document: bool
    repeated: int | None = None
    """How many of its first tokens the part before has given. None at a document's start."""


def _seamless(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[_Part]:
    """Parts of a long text get the ids of the whole. Each repeats the end of the last, as a tokenizer may mark a
    text's first word, and two stay joined where a token would cross from one to the other."""
    held = None
    for piece in pieces:
        part = _Part(*piece)
        if held:
            lead = held.text[-SEAM_CHARS:]
            before, across = tokenizer.encode_batch([lead, lead + piece.text[:SEAM_CHARS]])
            if np.array_equal(across[: len(before)], before):
                yield held
                part = _Part(lead + piece.text, piece.ends_document, len(before))
            else:
                part = _Part(held.text + piece.text, piece.ends_document, held.repeated)
        held = None if part.ends_document else part
        if not held:
            yield part


def _batches(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    limit = BATCH_CHARS_PER_CORE * len(os.sched_getaffinity(0))
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.text) + PIECE_OVERHEAD_CHARS
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenize(batch: list[_Part], tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """The batch's tokens with those around each document, each part's length, and which parts end a document."""
    start, end = np.array(tokenizer.start, np.int32), np.array([tokenizer.eod], np.int32)
    arrays, lengths = [], []
    for part, ids in zip(batch, tokenizer.encode_batch([part.text for part in batch]), strict=True):
        own = [start, ids] if part.repeated is None else [ids[part.repeated :]]
        arrays += own + [end] * part.ends_document
        lengths.append(sum(map(len, own)) + part.ends_document)
    return np.concatenate(arrays, dtype=np.int32), np.array(lengths), np.array([part.ends_document for part in batch])


def _tokenized(batches: Iterable[list[_Part]], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, ...]]:
    with ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(pool.submit(_tokenize, batch, tokenizer))
            if len(pending) > BATCHES_IN_FLIGHT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_shard(prefix: Path, stretches: Sequence[Stretch], reading: Reading, sidecar: dict, corpus: str = "") -> dict:
    """Writes all its files or none, and gives the sidecar. Where it is the whole of a `corpus`, it may not be empty."""
    tokenizer, size = reading.tokenizer, sum(stop - start for _, start, stop in stretches)
    try:
        with (
            indexed_writer(prefix, tokenizer.vocab_size) as writer,
            tqdm(total=size, unit="B", unit_scale=True, desc="Tokenizing", disable=None, leave=False) as bar,
        ):
            skip = (lambda fault: print(fault, file=writer.skipped)) if reading.skip_bad_records else None
            readers = [Reader(stretch, reading.text_field, bar.update, skip) for stretch in stretches]
            pieces = (piece for reader in readers for piece in reader.pieces())
            parts = (_Part(*piece) for piece in pieces) if reading.is_released else _seamless(pieces, tokenizer)
            for arrays in _tokenized(_batches(parts), tokenizer):
                writer.add(*arrays)
            if corpus and not writer.num_documents:
                raise UserError(f"The corpus {corpus} is empty: it has no document with text.")
            counts = {
                "tokenizer_copy": reading.keep_tokenizer(prefix.parent),
                "files": len(readers),
                "documents": writer.num_documents,
                "tokens": writer.num_tokens,
                "blank_records": sum(reader.blank for reader in readers),
                "skipped_records": sum(reader.skipped for reader in readers),
                "documents_by_file": [reader.documents for reader in readers],
            }
            writer.commit(prefix, sidecar := reading.facts | sidecar | counts)
    except OSError as error:
        raise RunError(
            f"Cannot write {prefix}.bin: {error.strerror}. Free some space or choose another place."
        ) from error
    return sidecar
