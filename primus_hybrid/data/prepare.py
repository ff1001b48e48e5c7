"""Tokenizes a corpus into Megatron's indexed format, streaming and on all cores."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from primus_hybrid.data.corpus import Piece, find_files, read_pieces
from primus_hybrid.data.indexed import (
    FORMAT_VERSION,
    SIDECAR_SUFFIX,
    as_prefix,
    indexed_writer,
    read_sidecar,
    with_suffix,
)
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import RunError, UserError

BATCH_CHARS_PER_CORE = 2**19
# A short record costs memory and time beyond its characters.
PIECE_OVERHEAD_CHARS = 64
# While one batch is turned into arrays under the GIL, the cores tokenize the other.
BATCHES_IN_FLIGHT = 2


def prepare(
    inputs: Sequence[str | Path],
    out: str | Path,
    tokenizer: Tokenizer,
    *,
    text_field: str = "text",
    overwrite: bool = False,
) -> dict:
    """Writes OUT.bin, OUT.idx and OUT.meta.json, all or nothing, and returns the last one's content."""
    prefix = as_prefix(out)
    if not prefix.name or str(out).endswith("/"):
        raise UserError(f"--out {out} is a folder. Give a file prefix, such as {prefix / 'corpus'}.")
    files = find_files(inputs)
    sidecar = {
        "format_version": FORMAT_VERSION,
        "tokenizer": tokenizer.name,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "inputs": [os.path.relpath(Path(name).expanduser(), prefix.parent) for name in inputs],
        "text_field": text_field,
    }
    if not overwrite:
        _refuse_to_replace_other_data(prefix, sidecar)
    size = sum(path.stat().st_size for path in files)
    try:
        with (
            indexed_writer(prefix, tokenizer.vocab_size) as writer,
            tqdm(total=size, unit="B", unit_scale=True, desc="Tokenizing", disable=None, leave=False) as bar,
        ):
            pieces = (piece for path in files for piece in read_pieces(path, text_field, bar.update))
            for arrays in _tokenized(_batches(pieces), tokenizer):
                writer.add(*arrays)
            if writer.num_documents == 0:
                raise UserError(f"The corpus {', '.join(map(str, inputs))} is empty: it has no document with text.")
            sidecar |= {"files": len(files), "documents": writer.num_documents, "tokens": writer.num_tokens}
            writer.commit(prefix, sidecar)
    except OSError as error:
        raise RunError(
            f"Cannot write {prefix}.bin: {error.strerror}. Free some space or choose another place."
        ) from error
    return sidecar


def _refuse_to_replace_other_data(prefix: Path, sidecar: dict) -> None:
    """The same command again only brings its own output up to date; anything else there may be the only copy."""
    there = [path for end in (".bin", ".idx", SIDECAR_SUFFIX) if (path := with_suffix(prefix, end)).exists()]
    if not there:
        return
    try:
        earlier = read_sidecar(prefix) or {}
    except UserError:
        raise UserError(f"{there[-1]} exists, and is not ours. Choose another --out, or add --overwrite.") from None
    if any(earlier.get(key) != sidecar[key] for key in ("inputs", "tokenizer_fingerprint", "text_field")):
        raise UserError(
            f"{there[0]} exists and was made from other inputs or settings. Choose another --out, or add --overwrite."
        )


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    limit = BATCH_CHARS_PER_CORE * (os.cpu_count() or 1)
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + PIECE_OVERHEAD_CHARS
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenized(batches: Iterable[list[Piece]], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, ...]]:
    with ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(pool.submit(_tokenize, batch, tokenizer))
            if len(pending) > BATCHES_IN_FLIGHT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _tokenize(batch: list[Piece], tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """The batch's tokens with an end token after each document, each piece's length, and which pieces end one."""
    ids = tokenizer.encode_batch([piece.text for piece in batch])
    lengths = np.array([len(piece_ids) for piece_ids in ids])
    ends_document = np.array([piece.ends_document for piece in batch])
    tokens = np.insert(np.concatenate(ids, dtype=np.int32), np.cumsum(lengths)[ends_document], tokenizer.eod)
    return tokens, lengths + ends_document, ends_document
