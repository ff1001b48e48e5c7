"""From the words of a blend to open sources: list their files, survey the shards, and prepare the text."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from primus_hybrid import log
from primus_hybrid.data import format_1
from primus_hybrid.data.blend import PYDOC, Source, parse_blend
from primus_hybrid.data.chat.account import note_left_out, summed, warn_of_endless_turns
from primus_hybrid.data.chat.template import today
from primus_hybrid.data.doubts import Doubt
from primus_hybrid.data.files import Entry, Listing, Purpose, list_files, named_entry, real_path
from primus_hybrid.data.formats import INDEXED
from primus_hybrid.data.indexed import SKIPPED_SUFFIX, read_sidecar
from primus_hybrid.data.memo import cache_folder
from primus_hybrid.data.parts import require_all_parts
from primus_hybrid.data.prepare import prepared_prefix
from primus_hybrid.data.provenance import check_tokenizer, foreign_shards
from primus_hybrid.data.shards import Shard, SurveyRequest, survey
from primus_hybrid.data.splits import named_beside_training
from primus_hybrid.data.storage import Place, canonical, forget_listings
from primus_hybrid.data.stream import TRAINING, VALIDATION, ShardSpan, TokenStream, check_ids
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizing import RECORDS_VERSION, Reading
from primus_hybrid.errors import UserError
from primus_hybrid.units import some

FEW_SHARDS = 16
"""A blend of no more than this many has each probed thoroughly."""


class DocumentLocation(NamedTuple):
    number: int
    """In its source, from 1."""
    file: str
    number_in_file: int


@dataclass
class OpenSource:
    spec: Source
    listing: Listing
    is_format_1: bool
    drops_long: bool = False
    """Whether a conversation that is longer than a sample is dropped, and not cut."""
    skips: bool = False
    """Whether its bad records are skipped."""
    shards: list[Shard] = field(default_factory=list)
    texts: dict[Shard, tuple[list[Entry], list[int]]] = field(default_factory=dict)
    """For a shard in the cache: the files that it was made from, and at which document each ends, if that is known."""
    streams: dict[int, TokenStream] = field(default_factory=dict)

    @cached_property
    def groups(self) -> list[list[Entry]]:
        """The entries of each shard. Text files that follow each other are prepared as one."""
        groups: list[list[Entry]] = []
        for alone, run in groupby(self.listing.entries, lambda it: it.kind == INDEXED or str(it.path) == PYDOC):
            entries = list(run)
            groups += [[entry] for entry in entries] if alone else [entries]
        return groups

    @property
    def is_corrected(self) -> bool:
        """Whether version 0.1.0 may have made other samples of the same files."""
        has_new_masks = any(shard.sidecar.get("records_version") == RECORDS_VERSION for shard in self.shards)
        may_skip_other_records = self.skips and bool(self.texts)
        return self.listing.is_corrected or has_new_masks or may_skip_other_records

    def document(self, span: ShardSpan, number: int) -> DocumentLocation:
        """`number` counts within the span's shard."""
        entries, ends = self.texts.get(span.shard, ([], []))
        if len(entries) != 1 and not ends:
            return DocumentLocation(span.documents_before + number, f"{span.shard.prefix}.bin", number)
        at = bisect_left(ends, number)
        return DocumentLocation(
            span.documents_before + number, str(entries[at].path), number - (ends[at - 1] if at else 0)
        )


def _segments(entries: list[Entry], documents: list[int]) -> tuple[int, ...]:
    """A file of records is split on its own. A text file is one document, so those that follow each other go as one."""
    segments: list[int] = []
    for is_text, run in groupby(zip(entries, documents, strict=True), lambda pair: pair[0].kind == "text"):
        counts = [count for _, count in run]
        segments += [sum(counts)] if is_text else counts
    return tuple(segments)


class Sources:
    """Needs no tokenizer until `open`, so that prepared data can say which one it has."""

    def __init__(
        self,
        words: Sequence[str],
        purpose: Purpose,
        cache_dir: str | Path | None = None,
        *,
        split: Sequence[float] = (),
        validated: Collection[str] = (),
        trained: Collection[str] = (),
        is_format_1: Callable[[int, Source], bool] = lambda place, source: False,
        long_conversations: str = "cut",
        trust_shards: bool = False,
        read_later: Collection[str] = (),
    ) -> None:
        """`validated` and `trained` are as for `list_files`. `read_later` names sources to open even at weight 0."""
        forget_listings()
        self._trusts_shards = trust_shards
        self.cache, self.split, self.purpose = cache_folder(cache_dir), tuple(split), purpose
        blend = parse_blend(words)
        self._unread = [source for source in blend if source.weight == 0 and source.name not in read_later]
        self.sources: list[OpenSource] = []
        for place, source in enumerate(source for source in blend if source not in self._unread):
            is_old = is_format_1(place, source)
            if is_old:
                listing = format_1.list_source(source, purpose)
            else:
                listing = list_files(source.paths, purpose, validated, trained)
            self.sources.append(OpenSource(source, listing, is_old, long_conversations == "drop"))
        self.doubts: list[Doubt] = [doubt for source in self.sources for doubt in source.listing.doubts]
        if purpose == "train":
            self.doubts += named_beside_training([path for source in self.sources for path in source.spec.paths])
        self._is_small = sum(len(source.groups) for source in self.sources) <= FEW_SHARDS

    @cached_property
    def real_paths(self) -> Counter[str]:
        return Counter(real_path(entry) for source in self.sources for entry in source.listing.entries)

    def _request(self, source: OpenSource, prefix: Place, segments: tuple[int, ...] = ()) -> SurveyRequest:
        return SurveyRequest(prefix, self._is_small or source.is_format_1, self.split, segments, self._trusts_shards)

    @cached_property
    def prepared(self) -> list[Shard]:
        """The shards that were given as such, in order."""
        given = [(source, path) for source in self.sources for path, kind in source.listing.entries if kind == INDEXED]
        shards = survey([self._request(*pair) for pair in given], self.cache)
        paths = {path for source in self.sources for path in source.spec.paths}
        if parts := [shard for shard in shards if "part" in shard.sidecar]:
            named = {entry.path for path in paths if (entry := named_entry(path, self.purpose))}
            require_all_parts((shard.prefix, shard.sidecar) for shard in parts if shard.prefix not in named)
        return shards

    def _prepare(self, source: OpenSource, entries: list[Entry], reading: Reading) -> Shard:
        prefix = prepared_prefix(str(source.spec), entries, reading, self.cache)
        documents = (read_sidecar(prefix) or {}).get("documents_by_file", [])
        (shard,) = survey(
            [self._request(source, prefix, _segments(entries, documents) if self.split else ())], self.cache
        )
        source.texts[shard] = entries, list(accumulate(documents))
        if source.is_format_1:
            format_1.note_long_texts(source.spec, entries, reading.tokenizer)
        return shard

    def _check_split(self, source: OpenSource) -> None:
        shown, documents = ",".join(f"{share:g}" for share in self.split), sum(s.documents for s in source.shards)
        for share, verb in ((TRAINING, "train"), (VALIDATION, "validate")):
            if [*self.split, 0][share] and not source.streams[share].num_tokens:
                raise UserError(
                    f"split={shown} leaves {source.spec} nothing to {verb} on: it cuts each shard between documents, "
                    f"and the source has {documents:,} in {len(source.listing.entries):,} files. Give other shares, or "
                    "valid_data_path instead."
                )
        for path, kind in source.listing.entries:
            if kind == "text" and self.real_paths[canonical(path)] > 1:
                raise UserError(
                    f"{path} is given twice, so split={shown} could train and validate on it. Give it once."
                )

    def _note_records(self, source: OpenSource) -> None:
        if skipping := [shard for shard in source.shards if shard.sidecar.get("skipped_records")]:
            count = sum(shard.sidecar["skipped_records"] for shard in skipping)
            logs = some([f"{shard.prefix}{SKIPPED_SUFFIX}" for shard in skipping], 2)
            log.warn(f"{source.spec}: bad records that were skipped: {count:,}. They are named in {logs}.")
        chats = [shard for shard in source.shards if shard.sidecar.get("conversations")]
        if older := [shard.prefix for shard in chats if shard.sidecar.get("records_version") != RECORDS_VERSION]:
            log.note(
                f"{some(older, 2)} keeps the masks that an earlier version gave it. Prepare it again for a new run."
            )
        if blank := sum(shard.sidecar.get("blank_records", 0) for shard in source.shards):
            log.note(f"{source.spec}: blank documents that were left out: {blank:,}.")
        note_left_out(summed([shard.sidecar for shard in source.shards]), f"{source.spec}: ")
        if twice := [path for path, count in Counter(path for path, _ in source.listing.entries).items() if count > 1]:
            log.warn(f"{source.spec} names {some(twice, 3)} more than once, and each time counts.")

    @property
    def has_conversations(self) -> bool:
        return any(stream.has_conversations for source in self.sources for stream in source.streams.values())

    def open(
        self,
        tokenizer: Tokenizer,
        text_field: str | None = None,
        skip_bad_records: bool = False,
        day: str | None = None,
    ) -> list[OpenSource]:
        """`day` is the date that a chat template takes for today's."""
        for unread in self._unread:
            log.note(f"{unread} has the weight 0, and is not read.")
        check_tokenizer(self.prepared, tokenizer)
        for shard in self.prepared:
            if not 0 <= shard.worst[1] < tokenizer.vocab_size:
                check_ids(shard, shard.worst[0], np.array(shard.worst[1:]), tokenizer)
        self.doubts += foreign_shards(self.prepared, tokenizer)
        prepared = iter(self.prepared)
        for source in self.sources:
            source.skips = skip_bad_records
            reading_class = format_1.Format1Reading if source.is_format_1 else Reading
            reading = reading_class(tokenizer, text_field, skip_bad_records, day or today())
            source.shards = [
                next(prepared) if entries[0].kind == INDEXED else self._prepare(source, entries, reading)
                for entries in source.groups
            ]
            source.streams = {share: TokenStream(source.shards, share, tokenizer) for share in (TRAINING, VALIDATION)}
            if self.split:
                self._check_split(source)
            source.listing.note_left_out()
            self._note_records(source)
        if self.has_conversations:
            warn_of_endless_turns(tokenizer)
        return self.sources
