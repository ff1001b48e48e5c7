"""Turns stretches of corpus files into one indexed shard, streaming and on all cores."""

import hashlib
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from primus_hybrid.bucket import Location
from primus_hybrid.data.chat import replies
from primus_hybrid.data.chat.account import summed
from primus_hybrid.data.chat.template import ChatTemplate, tells_the_date, template_digest, today
from primus_hybrid.data.corpus import MAX_UNDIVIDED_BYTES, TEXT_FIELD, CorpusReader, FileRange, TextPiece, in_pieces
from primus_hybrid.data.indexed import FORMAT_VERSION, indexed_writer
from primus_hybrid.data.ranges import patiently
from primus_hybrid.data.storage import Place, is_file, move_into_place
from primus_hybrid.data.tokenizer import BYTES, Tokenizer
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.scratch import scratch_beside

BATCH_BYTES_PER_CORE = 2**19
# A short record costs memory and time beyond its bytes.
PIECE_OVERHEAD_BYTES = 64
# While one batch is turned into arrays under the GIL, the cores tokenize the other.
BATCHES_IN_FLIGHT = 2
SEAM_CHARS = 256
RECORDS_VERSION = 2
"""Goes up when the same conversations give other tokens or masks, or when records are read that were skipped."""


class Chunk(NamedTuple):
    """What the tokenizer is given at once: a document, or a part of a long one."""

    text: str
    ends_document: bool
    conversation: replies.Rendered | None = None
    repeated: int | None = None
    """How many of its first tokens the part before has given. None at a document's start."""


@dataclass(frozen=True)
class Reading:
    """All but the files that decides the tokens."""

    tokenizer: Tokenizer
    text_field: str | None = None
    skip_bad_records: bool = False
    day: str = field(default_factory=today)
    """The date that a chat template takes for today's."""

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.day)

    @property
    def chat_facts(self) -> dict:
        """What decides the tokens of conversations too."""
        day = {"day": self.day} if tells_the_date(self.tokenizer) else {}
        return {"chat_template": template_digest(self.tokenizer), "records_version": RECORDS_VERSION} | day

    def has_the_template_of(self, sidecar: dict) -> bool:
        """Whether it would write that shard's conversations, if there are any, as they are."""
        return not sidecar.get("conversations") or self.chat_facts.items() <= sidecar.items()

    @property
    def facts(self) -> dict:
        """What a sidecar says of it."""
        tokenizer = self.tokenizer
        return {
            "format_version": FORMAT_VERSION,
            "tokenizer": tokenizer.name,
            "tokenizer_fingerprint": tokenizer.fingerprint,
            "vocab_size": tokenizer.vocab_size,
            "text_field": self.text_field or TEXT_FIELD,
        }

    def chunks(self, pieces: Iterable[TextPiece]) -> Iterator[Chunk]:
        return _seamless(pieces, self.tokenizer)

    @cached_property
    def _copy_name(self) -> str:
        return "tokenizer-" + hashlib.sha256(json.dumps(self.tokenizer.files()).encode()).hexdigest()[:16]

    def keep_tokenizer(self, folder: Place) -> str | None:
        """Gives the name of the copy, which all data in the folder that has this tokenizer shares."""
        if self.tokenizer.fingerprint == BYTES and not self.tokenizer.settings:
            return None
        copy = folder / self._copy_name
        if isinstance(copy, Location):
            patiently(lambda: self._upload_tokenizer(copy))
        elif not copy.exists():
            with scratch_beside(copy) as scratch:
                self.tokenizer.save(scratch / "result")
                try:
                    (scratch / "result").rename(copy)
                except OSError:
                    if not copy.exists():  # Otherwise another job was first.
                        raise
        return copy.name

    def _upload_tokenizer(self, copy: Location) -> None:
        """A bucket's folder does not appear at once, so each job adds what is missing."""
        with tempfile.TemporaryDirectory() as scratch:
            self.tokenizer.save(saved := Path(scratch, "result"))
            for path in saved.rglob("*"):
                if path.is_file() and not is_file(file := copy / str(path.relative_to(saved))):
                    move_into_place(path, file)


def _seamless(pieces: Iterable[TextPiece], tokenizer: Tokenizer) -> Iterator[Chunk]:
    """Parts of a long text get the ids of the whole. Each repeats the end of the last, as a tokenizer may mark a
    text's first word, and two stay joined where a token would cross from one to the other."""
    held = None
    for piece in chain.from_iterable(map(in_pieces, pieces)):
        part = Chunk(*piece)
        if held:
            lead = held.text[-SEAM_CHARS:]
            before, across = tokenizer.encode_batch([lead, lead + piece.text[:SEAM_CHARS]])
            if np.array_equal(across[: len(before)], before):
                yield held
                part = Chunk(lead + piece.text, piece.ends_document, repeated=len(before))
            elif len(held.text.encode()) > MAX_UNDIVIDED_BYTES:
                raise UserError(
                    f"A text that begins {held.text[:40]!r} has no place in {MAX_UNDIVIDED_BYTES:,} bytes where its "
                    "tokens part. Split or remove it."
                )
            else:
                part = Chunk(held.text + piece.text, piece.ends_document, repeated=held.repeated)
        held = None if part.ends_document else part
        if not held:
            yield part


def _batches(parts: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    limit = BATCH_BYTES_PER_CORE * len(os.sched_getaffinity(0))
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.text.encode()) + PIECE_OVERHEAD_BYTES
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Tokens(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    """Of each sequence."""
    ends_document: np.ndarray
    counts: dict
    """What a sidecar says of its conversations."""


def _tokenize(batch: list[Chunk], reading: Reading) -> _Tokens:
    """A part of a text is one sequence, with the tokens around its document. A conversation is several."""
    tokenizer = reading.tokenizer
    start, end = np.array(tokenizer.start, np.int32), np.array([tokenizer.eod], np.int32)
    texts = iter(tokenizer.encode_batch([part.text for part in batch if not part.conversation]))
    rendered = [part.conversation for part in batch if part.conversation]
    conversations = replies.encode(rendered, reading.template) if rendered else []
    arrays, lengths, ends, upcoming = [], [], [], iter(conversations)
    for part in batch:
        if part.conversation:
            ids, stretches = next(upcoming)
            arrays.append(ids)
            lengths += [0, *stretches]
            ends += [False] * len(stretches)
        else:
            own = [start, next(texts)] if part.repeated is None else [next(texts)[part.repeated :]]
            if part.ends_document:
                own.append(end)
            arrays += own
            lengths.append(sum(map(len, own)))
        ends.append(part.ends_document)
    counts = {
        "conversations": len(conversations),
        "reply_tokens": sum(int(stretches[1::2].sum()) for _, stretches in conversations),
        "longest_conversation": max((len(ids) for ids, _ in conversations), default=0),
    }
    return _Tokens(np.concatenate(arrays, dtype=np.int32), np.array(lengths), np.array(ends), counts)


def _tokenized(batches: Iterable[list[Chunk]], reading: Reading) -> Iterator[_Tokens]:
    with ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
        pending: deque[Future] = deque()
        for batch in batches:
            pending.append(pool.submit(_tokenize, batch, reading))
            if len(pending) > BATCHES_IN_FLIGHT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_shard(
    prefix: Place,
    stretches: Sequence[FileRange],
    reading: Reading,
    sidecar: dict,
    corpus: str = "",
    may_differ: bool = True,
) -> dict:
    """Writes all its files or none, and gives the sidecar. Where it is the whole of a `corpus`, it may not be empty."""
    tokenizer, size = reading.tokenizer, sum(stop - start for _, start, stop in stretches)
    try:
        with (
            indexed_writer(prefix, tokenizer.vocab_size) as writer,
            tqdm(total=size, unit="B", unit_scale=True, desc="Tokenizing", disable=None, leave=False) as bar,
        ):
            skip = (lambda fault: print(fault, file=writer.skipped)) if reading.skip_bad_records else None
            readers = [
                CorpusReader(stretch, reading.text_field, bar.update, skip, lambda: reading.template)
                for stretch in stretches
            ]
            pieces = (piece for reader in readers for piece in reader.pieces())
            chat: dict = {}
            for tokens, lengths, ends_document, own in _tokenized(_batches(reading.chunks(pieces)), reading):
                writer.add(tokens, lengths, ends_document)
                chat = summed([chat, own])
            left_out = [{"beside_text": it.beside_text, "fields_left_out": it.fields_left_out} for it in readers]
            chat = summed([chat, *left_out]) | (reading.chat_facts if chat else {})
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
            sidecar = reading.facts | sidecar | counts | chat
            writer.commit(prefix, sidecar, may_differ)
    except OSError as error:
        place = "another place" if isinstance(prefix, Path) else "another XDG_CACHE_HOME, where it is written first"
        raise RunError(f"Cannot write {prefix}.bin: {error.strerror}. Free some space or choose {place}.") from error
    return sidecar
