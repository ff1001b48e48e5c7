"""Text that both training and validation would read.

Paths show a file that is given for both. A copy, a file in another format and prepared data show only in their tokens,
so documents are compared too.
"""

import contextlib
import functools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from primus_hybrid.bucket import Location
from primus_hybrid.data import format_1
from primus_hybrid.data.doubts import TRAIN_ON_HELD_OUT, Doubt
from primus_hybrid.data.files import real_path
from primus_hybrid.data.indexed import read_sidecar
from primus_hybrid.data.memo import cached
from primus_hybrid.data.ranges import at_once
from primus_hybrid.data.shards import Shard, spread
from primus_hybrid.data.sources import OpenSource, Sources
from primus_hybrid.data.storage import absolute, canonical, from_relative_name
from primus_hybrid.errors import UserError
from primus_hybrid.units import some

MOST_DOCUMENTS = 2**14
"""So many are compared on each side, besides the first of each file."""
MOST_TOKENS = 2**14
"""So many tokens of a document go into its checksum."""
SHARED_AT_MOST = 0.1
"""The share of a validation file's tokens that training may hold too, because real corpora repeat some documents."""
FEWEST_DOCUMENTS = 10
"""Files with fewer are judged together."""

type DocumentKey = tuple[int, int]
"""A document's length, and a checksum of its tokens."""


def _inputs(names: tuple[str, ...], version: int) -> list[str]:
    with contextlib.suppress(UserError):  # The text may be long gone.
        listing = format_1.recorded_inputs(names, version)
        return [real_path(entry) for entry in listing.entries]
    return []


def _texts(source: OpenSource, buckets: set[str]) -> Iterator[tuple[str, str]]:
    """Each file whose text the source holds, and what holds it: itself, a shard, or the parts of a job array.

    No bucket is asked but these.
    """
    yield from ((real_path(entry),) * 2 for entry in source.listing.entries)
    held = {}
    for shard in source.shards:
        inputs = [from_relative_name(name, shard.prefix.parent) for name in shard.sidecar.get("inputs", [])]
        names = tuple(absolute(it) for it in inputs if isinstance(it, Path) or it.bucket in buckets)
        if names:
            is_part = "corpus" in shard.sidecar
            holder = f"parts {shard.sidecar['corpus']}" if is_part else canonical(f"{shard.prefix}.bin")
            held[holder] = names, shard.sidecar["format_version"]
    listed = functools.cache(_inputs)
    yield from ((path, holder) for holder, origin in held.items() for path in listed(*origin))


def _key(shard: Shard, document: int) -> DocumentKey:
    reader = shard.open()
    start = reader.document_start(document)
    length = reader.document_start(document + 1) - start
    return length, zlib.crc32(reader.tokens(start, min(length, MOST_TOKENS)).data)


def _documents_by_file(shard: Shard) -> list[range]:
    counts = (read_sidecar(shard.prefix) or {}).get("documents_by_file", [shard.documents])
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)]) if stop > start]


def _files(shards: Sequence[Shard]) -> dict[Shard, list[range]]:
    each = at_once if any(shard.is_in_bucket for shard in shards) else map
    return dict(zip(shards, each(_documents_by_file, shards), strict=True))


def _keys(documents: list[tuple[Shard, int]]) -> list[DocumentKey]:
    each = at_once if any(shard.is_in_bucket for shard, _ in documents) else map
    return list(each(lambda document: _key(*document), documents))


def _validated(valid: Sequence[OpenSource]) -> dict[tuple[str, int, int], set[DocumentKey]]:
    """The first and last documents of each file, by the name of its source and its place there."""
    files = [
        (str(source.spec), number, shard, documents)
        for source in valid
        for number, (shard, own) in enumerate(_files(source.shards).items())
        for documents in own
    ]
    files = list(spread(files, MOST_DOCUMENTS))
    half = max(FEWEST_DOCUMENTS, MOST_DOCUMENTS // max(len(files), 1) // 2)
    places, compared = [], []
    for name, number, shard, documents in files:
        place = (name, number, documents.start) if len(documents) >= FEWEST_DOCUMENTS else (name, -1, -1)
        for document in {*documents[:half], *documents[-half:]}:
            places.append(place)
            compared.append((shard, document))
    keys: dict[tuple[str, int, int], set[DocumentKey]] = defaultdict(set)
    for place, key in zip(places, _keys(compared), strict=True):
        keys[place].add(key)
    return keys


def _trained(train: Sequence[OpenSource], wanted: set[DocumentKey]) -> set[DocumentKey]:
    """Those of the wanted documents that are found. A copied stretch is followed from any document that is met."""
    shards, found = [shard for source in train for shard in source.shards], set[DocumentKey]()
    pending: list[tuple[Shard, int]] = []
    for shard, files in _files(shards).items():
        firsts = [documents.start for documents in spread(files, MOST_DOCUMENTS)]
        others = spread(range(shard.documents), max(1, MOST_DOCUMENTS // len(shards)))
        pending += [(shard, document) for document in (*firsts, *others)]
    while pending:
        met, pending = zip(pending, _keys(pending), strict=True), []
        for (shard, document), key in met:
            if key in wanted and key not in found:
                found.add(key)
                pending += [(shard, near) for near in (document - 1, document + 1) if 0 <= near < shard.documents]
    return found


def _sources_in_both(train: Sequence[OpenSource], valid: Sequence[OpenSource]) -> list[str]:
    validated = _validated(valid)
    trained = _trained(train, set().union(*validated.values()))

    def tokens(keys: set[DocumentKey]) -> int:
        return sum(length for length, _ in keys)

    shared = (name for (name, *_), keys in validated.items() if tokens(keys & trained) > SHARED_AT_MOST * tokens(keys))
    return sorted(set(shared))


def _cached_sources_in_both(train: Sequence[OpenSource], valid: Sequence[OpenSource], cache: Path) -> list[str]:
    """One rank of a node compares the documents for all."""
    shards = [shard for source in (*train, *valid) for shard in source.shards]
    stamps = [stamp for shard in shards for stamp in shard.stamps]
    names = [(str(source.spec), len(source.shards)) for source in valid]
    question = str(shards[0].prefix), stamps, [names, [shard.identity for shard in shards]]
    return cached(cache, [question], lambda _: _sources_in_both(train, valid))[0]


def _cut_twice(train: Sequence[OpenSource]) -> list[str]:
    """A split cuts a file at one place, and a shard that was made from it at another."""
    holders: dict[str, set[str]] = defaultdict(set)
    buckets = {path.bucket for source in train for path, _ in source.listing.entries if isinstance(path, Location)}
    for path, holder in (pair for source in train for pair in _texts(source, buckets)):
        holders[path].add(holder)
    return [path for path, found in holders.items() if len(found) > 1]


def held_out_in_training(train: Sources, valid: Sources | None) -> list[Doubt]:
    """At most one doubt about open sources. Without `valid`, the training data's own split validates."""
    if valid is None:
        twice = _cut_twice(train.sources)
        finding = f"The text of {some(twice, 3)} is in the blend in two forms, so split may validate on trained text."
        return [Doubt(finding, "Give it once.", TRAIN_ON_HELD_OUT)] if twice else []
    both = sorted(train.real_paths.keys() & valid.real_paths.keys())
    both = both or _cached_sources_in_both(train.sources, valid.sources, train.cache)
    finding = f"Training reads the text of {some(both, 3)} too, so the validation loss is not that of unseen text."
    remedy = "Take it out of the training data, or hold a share out with split."
    return [Doubt(finding, remedy, TRAIN_ON_HELD_OUT)] if both else []
