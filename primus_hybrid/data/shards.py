"""What is known about a shard without holding it open: its size, its identity, and where a split cuts it."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from primus_hybrid.bucket import Location
from primus_hybrid.data.indexed import SIDECAR_SUFFIX, IndexedReader, read_sidecar, with_suffix
from primus_hybrid.data.memo import Stamp, cached, digest, stamp
from primus_hybrid.data.storage import Place
from primus_hybrid.errors import UserError

MOST_OPEN = 64
SURVEY_VERSION = 2
TOKENS_AT_ONCE = 2**17
_OF_THE_SIDECAR = (
    *("format_version", "tokenizer", "tokenizer_fingerprint", "tokenizer_copy", "vocab_size", "skipped_records"),
    *("blank_records", "inputs", "corpus", "part", "parts", "jobs"),
    *("conversations", "chat_template", "records_version", "beside_text", "fields_left_out"),
)


class Probe(NamedTuple):
    """Evenly spaced blocks and document starts: all of a small shard, and a fixed amount of a huge one."""

    blocks: int
    tokens: int
    documents: int


# Checkpoints record what these two give, so neither may change.
QUICK, THOROUGH = Probe(32, 2**11, 16), Probe(64, 2**17, 1024)
QUICK_CHECKS, THOROUGH_CHECKS = 2, 512
"""The blocks that are checked before a start. The last is always among them, because copies break off there."""


class SurveyRequest(NamedTuple):
    prefix: Place
    is_thorough: bool
    split: tuple[float, ...] = ()
    segments: tuple[int, ...] = ()
    """The documents of each stretch that the split cuts apart from the others. By default there is one."""
    is_trusted: bool = False


def spread[Item](items: Sequence[Item], most: int) -> Sequence[Item]:
    """Evenly spaced ones, from the last backwards."""
    return items[:: -max(1, math.ceil(len(items) / most))]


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
        tokens = reader.peek(group, probe.tokens)
        content.update(tokens.data)
        unsigned = tokens.view(np.uint64)
        at = int(unsigned.argmax())
        worst = max(worst, (int(unsigned[at]), group[at // probe.tokens] + at % probe.tokens))
    documents = range(0, reader.num_documents, max(1, reader.num_documents // probe.documents))
    for start in reader.map(reader.document_start, documents):
        content.update(start.to_bytes(8, "little"))
    return content.hexdigest()[:16], worst[1]


def _survey(request: SurveyRequest) -> dict:
    sidecar = read_sidecar(request.prefix) or {}
    reader = IndexedReader(request.prefix, request.is_trusted)
    checked = spread(range(reader.num_tokens), THOROUGH_CHECKS if request.is_thorough else QUICK_CHECKS)
    list(reader.map(lambda position: reader.tokens(position, 1), checked))
    identity, worst = quick = _probe(reader, QUICK)
    fingerprint, worst = _probe(reader, THOROUGH) if request.is_thorough else quick
    if sidecar.get("conversations"):
        # The index alone says which tokens carry loss.
        identity, fingerprint = (digest([it, reader.lengths_digest()])[:16] for it in (identity, fingerprint))
    elif not sidecar and reader.num_documents and reader.stretches(0) is not None:
        raise UserError(
            f"{reader.path} holds conversations, and needs {request.prefix}{SIDECAR_SUFFIX}. Copy that too."
        )
    edges = set(reader.map(reader.document_start, [reader.num_documents * eighth // 8 for eighth in range(9)]))
    first_tokens = set(reader.peek(edges - {reader.num_tokens}, 1).tolist())
    last_tokens = set(reader.peek([edge - 1 for edge in edges if edge], 1).tolist())
    cuts, before = [], 0
    for documents in request.segments or [reader.num_documents]:
        points = [before + point for point in split_points(request.split, documents)[:3]]
        cuts.append([(point, reader.document_start(point)) for point in points])
        before += documents
    return {
        "documents": reader.num_documents,
        "identity": identity,
        "fingerprint": fingerprint,
        "worst": (worst, int(reader.peek([worst], 1)[0])),
        "first_tokens": sorted(first_tokens),
        "last_token": last_tokens.pop() if len(last_tokens) == 1 else None,
        "cuts": cuts,
        "sidecar": {name: sidecar[name] for name in _OF_THE_SIDECAR if name in sidecar},
    }


def _stamps(prefix: Place) -> list[Stamp]:
    return [stamp(with_suffix(prefix, ending)) for ending in (".bin", ".idx", SIDECAR_SUFFIX)]


@dataclass(frozen=True, eq=False)
class Shard:
    prefix: Place
    stamps: list[Stamp]
    is_trusted: bool
    documents: int
    identity: str
    """From the quick probe, so it is the same in any blend."""
    fingerprint: str
    worst: tuple[int, int]
    """A position and its id."""
    first_tokens: list[int]
    """What some of its documents begin with."""
    last_token: int | None
    """What those end in, if they all end alike."""
    cuts: list[list[tuple[int, int]]]
    """For each segment, the document and token at which training begins, validation begins, and validation ends."""
    sidecar: dict
    """Empty for another tool's shard."""

    @property
    def is_in_bucket(self) -> bool:
        return isinstance(self.prefix, Location)

    def open(self) -> IndexedReader:
        return self._lasting_reader if self.is_in_bucket else self._recent_reader()

    @functools.cached_property
    def _lasting_reader(self) -> IndexedReader:
        """It holds no descriptor, and opening it again would take requests."""
        return self._new_reader()

    @functools.lru_cache(MOST_OPEN)  # noqa: B019 (the cache is what bounds the open files)
    def _recent_reader(self) -> IndexedReader:
        return self._new_reader()

    def _new_reader(self) -> IndexedReader:
        reader = IndexedReader(self.prefix, self.is_trusted)
        again = SurveyRequest(self.prefix, is_thorough=False, is_trusted=True)
        if _stamps(self.prefix) != self.stamps and _survey(again)["identity"] != self.identity:
            raise UserError(f"{reader.path} has changed since the run began. Restore it.")
        return reader


def survey(requests: Sequence[SurveyRequest], cache: Path) -> list[Shard]:
    questions = [(str(prefix), _stamps(prefix), [SURVEY_VERSION, *rest]) for prefix, *rest in requests]  # type: ignore[arg-type]
    answers = cached(cache, questions, lambda at: _survey(requests[at]))
    return [
        Shard(request.prefix, stamps, request.is_trusted, **answer)
        for request, (_, stamps, _), answer in zip(requests, questions, answers, strict=True)
    ]
