"""What is known about a shard without holding it open: its size, its identity, and where a split cuts it."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from primus_hybrid.data.indexed import SIDECAR_SUFFIX, IndexedReader, read_sidecar
from primus_hybrid.data.memo import Stamp, digest, remembered, stamp
from primus_hybrid.errors import UserError

MOST_OPEN = 64
SURVEY_VERSION = 1
TOKENS_AT_ONCE = 2**17
_OF_THE_SIDECAR = (
    *("format_version", "tokenizer", "tokenizer_fingerprint", "tokenizer_copy", "vocab_size", "skipped_records"),
    *("blank_records", "inputs", "corpus", "part", "parts", "jobs"),
    *("conversations", "chat_template", "beside_text", "fields_left_out"),
)


class Probe(NamedTuple):
    """Evenly spaced blocks and document starts: all of a small shard, and a fixed amount of a huge one."""

    blocks: int
    tokens: int
    documents: int


# Checkpoints record what these two give, so neither may change.
QUICK, THOROUGH = Probe(32, 2**11, 16), Probe(64, 2**17, 1024)


class Request(NamedTuple):
    prefix: Path
    is_thorough: bool
    split: tuple[float, ...] = ()
    segments: tuple[int, ...] = ()
    """The documents of each stretch that the split cuts apart from the others. By default there is one."""


def split_points(split: Sequence[float], documents: int) -> list[int]:
    """Where training, validation and the rest begin and end, with Megatron's arithmetic and so its rounding."""
    shares = np.array([*split, 0, 0][:3] if split else [1, 0, 0], np.float64)
    return [0, *(round(edge * float(documents)) for edge in accumulate((shares / shares.sum()).tolist()))]


def _probe(reader: IndexedReader, probe: Probe) -> tuple[str, int]:
    """A hash, and the place of the id that is likeliest to lie outside a vocabulary."""
    total, worst = reader.num_tokens, (0, 0)
    content = hashlib.sha256(f"{total} {reader.num_documents}".encode())
    firsts = range(0, total, max(probe.tokens, total // probe.blocks))
    # Small blocks are handled together: over many small steps, the survey's threads mostly wait for each other.
    for group in batched(firsts, max(1, TOKENS_AT_ONCE // probe.tokens)):
        content.update((tokens := reader.blocks(group, probe.tokens)).data)
        at = int((unsigned := tokens.view(np.uint64)).argmax())
        worst = max(worst, (int(unsigned[at]), group[at // probe.tokens] + at % probe.tokens))
    for document in range(0, reader.num_documents, max(1, reader.num_documents // probe.documents)):
        content.update(reader.document_start(document).to_bytes(8, "little"))
    return content.hexdigest()[:16], worst[1]


def _survey(request: Request) -> dict:
    sidecar = read_sidecar(request.prefix) or {}
    reader = IndexedReader(request.prefix)
    identity, worst = quick = _probe(reader, QUICK)
    fingerprint, worst = _probe(reader, THOROUGH) if request.is_thorough else quick
    if sidecar.get("conversations"):
        # The index alone says which tokens carry loss.
        identity, fingerprint = (digest([it, reader.lengths_digest()])[:16] for it in (identity, fingerprint))
    elif not sidecar and reader.num_documents and reader.stretches(0) is not None:
        raise UserError(
            f"{reader.path} holds conversations, and needs {request.prefix}{SIDECAR_SUFFIX}. Copy that too."
        )
    starts = {reader.document_start(reader.num_documents * eighth // 8) for eighth in range(8)} - {reader.num_tokens}
    cuts, before = [], 0
    for documents in request.segments or [reader.num_documents]:
        points = [before + point for point in split_points(request.split, documents)[:3]]
        cuts.append([(point, reader.document_start(point)) for point in points])
        before += documents
    return {
        "documents": reader.num_documents,
        "identity": identity,
        "fingerprint": fingerprint,
        "worst": (worst, int(reader.tokens(worst, 1)[0])),
        "first_tokens": sorted({int(reader.tokens(start, 1)[0]) for start in starts}),
        "cuts": cuts,
        "sidecar": {name: sidecar[name] for name in _OF_THE_SIDECAR if name in sidecar},
    }


def _stamps(prefix: Path) -> list[Stamp]:
    return [stamp(f"{prefix}{ending}") for ending in (".bin", ".idx", SIDECAR_SUFFIX)]


@dataclass(frozen=True, eq=False)
class Shard:
    prefix: Path
    stamps: list[Stamp]
    documents: int
    identity: str
    """From the quick probe, so it is the same in any blend."""
    fingerprint: str
    worst: tuple[int, int]
    """A position and its id."""
    first_tokens: list[int]
    """What some of its documents begin with."""
    cuts: list[list[tuple[int, int]]]
    """For each segment, the document and token at which training begins, validation begins, and validation ends."""
    sidecar: dict
    """Empty for another tool's shard."""

    @functools.lru_cache(MOST_OPEN)  # noqa: B019 (the cache is what bounds the open files)
    def open(self) -> IndexedReader:
        reader = IndexedReader(self.prefix)
        if _stamps(self.prefix) != self.stamps and _survey(Request(self.prefix, False))["identity"] != self.identity:
            raise UserError(f"{reader.path} has changed since the run began. Restore it.")
        return reader


def survey(requests: Sequence[Request], cache: Path) -> list[Shard]:
    questions = [(str(prefix), _stamps(prefix), [SURVEY_VERSION, *rest]) for prefix, *rest in requests]  # type: ignore[arg-type]
    answers = remembered(cache, questions, lambda at: _survey(requests[at]))
    return [Shard(r.prefix, q[1], **answer) for r, q, answer in zip(requests, questions, answers, strict=True)]
