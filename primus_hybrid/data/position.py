"""Where each source stands in a run whose branches or schedule change the blend. Checkpoints keep this record."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

from primus_hybrid.data.memo import digest
from primus_hybrid.data.order import taken
from primus_hybrid.data.samples import BlendedSamples, packed
from primus_hybrid.data.sources import OpenSource
from primus_hybrid.data.storage import canonical
from primus_hybrid.data.stream import TRAINING
from primus_hybrid.data.tokenizing import RECORDS_VERSION
from primus_hybrid.errors import UserError


@dataclass(frozen=True)
class SourceState:
    """A source in one blend. Checkpoints store it under these names."""

    name: str
    identity: str
    place: str
    """A digest of its paths."""
    number: int
    """Decides the source's order, and stays with it from blend to blend."""
    weight: int
    offset: int
    """The samples that it had given when the blend began."""
    released_path: str | None
    """Set where the source is read as format 1 read it."""


@dataclass(frozen=True)
class BlendStage:
    first: int
    """The run's sample with which this blend begins. Generated repeats are not counted."""
    shares: list[SourceState]

    @classmethod
    def of(cls, blend: BlendedSamples, numbers: Sequence[int] = ()) -> "BlendStage":
        shares = []
        for at, samples in enumerate(blend.sources):
            spec, number = samples.source.spec, numbers[at] if numbers else at
            place = digest([canonical(path) for path in spec.paths])[:8]
            path = spec.paths[0] if samples.source.is_format_1 else None
            shares.append(
                SourceState(
                    spec.name, samples.stream.identity, place, number, blend.weights[at], blend.offsets[at], path
                )
            )
        return cls(blend.first, shares)

    def blend(self, sources: Sequence[OpenSource], seq_length: int, seed: int) -> BlendedSamples:
        samples = packed(sources, TRAINING, seq_length, seed, numbers=[share.number for share in self.shares])
        return BlendedSamples(samples, self.first, [share.offset for share in self.shares])

    def positions(self, samples: int) -> list[int]:
        """How many each source has given once the run has used up so many."""
        counts = taken(samples - self.first, [0, *accumulate(share.weight for share in self.shares)])
        return [share.offset + count for share, count in zip(self.shares, counts, strict=True)]


@dataclass(frozen=True)
class DataState:
    """Checkpoints store it under these names."""

    stages: list[BlendStage] = field(default_factory=list)
    """Also those that a schedule has yet to reach."""
    released_validation: list[str] = field(default_factory=list)
    """The paths of validation that are read as format 1 read them."""
    day: str | None = None
    """The date that the run's chat template takes for today's, if it asks."""
    records_version: int = RECORDS_VERSION

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "DataState":
        stages = [
            BlendStage(stage["first"], [SourceState(**share) for share in stage["shares"]]) for stage in saved["stages"]
        ]
        return cls(stages, saved["released_validation"], saved.get("day"), saved.get("records_version", 1))

    def saved(self) -> dict[str, Any]:
        return asdict(self)

    def until(self, samples: int) -> "DataState":
        """Without the blends that have given none of the run's first samples."""
        return replace(self, stages=[self.stages[0], *(stage for stage in self.stages[1:] if stage.first < samples)])

    def ends_with(self, stage: BlendStage) -> bool:
        return self.differs_only_in((), stage, is_weighted=True)

    def _standing(self, samples: int) -> dict[tuple[str, int], SourceState]:
        """Every source that the run has ever had, by its content and, where that is in a blend twice, its turn."""
        standing = {}
        for stage, end in zip(self.stages, [*(stage.first for stage in self.stages[1:]), samples], strict=True):
            for key, share, position in zip(_keys(stage), stage.shares, stage.positions(end), strict=True):
                standing[key] = replace(share, offset=position)
        return standing

    def positions(self, samples: int) -> dict[str, int]:
        """How many each source, by its name, has given once the run has used up so many."""
        return {share.name: share.offset for share in self.until(samples)._standing(samples).values()}

    def corrected(self, sources: Sequence[OpenSource]) -> list[str]:
        """The names of the sources that give other samples than in this run, because they are now read rightly."""
        if self.records_version == RECORDS_VERSION or not self.stages:
            return []
        identities = {share.identity for share in self.stages[-1].shares}
        names = {share.name for share in self.stages[-1].shares}
        changed = (source for source in sources if source.streams[TRAINING].identity not in identities)
        return [source.spec.name for source in changed if source.is_corrected and source.spec.name in names]

    def differs_only_in(self, corrected: Collection[str], stage: BlendStage, is_weighted: bool) -> bool:
        """Whether this is the run's last blend, but for the samples of these sources."""

        def described(stage: BlendStage) -> list[tuple[str, int | None]]:
            return [
                (share.name if share.name in corrected else share.identity, share.weight if is_weighted else None)
                for share in stage.shares
            ]

        return described(self.stages[-1]) == described(stage)

    def then(self, stage: BlendStage, samples: int, corrected: Collection[str] = ()) -> "DataState":
        """With another blend from this sample on. Each source goes on from where it was, and a new one begins."""
        standing, last, shares = self._standing(samples), self.stages[-1], []
        number = max(share.number for share in standing.values())
        present = {share.identity for share in stage.shares}
        gone = [share for share in last.shares if share.identity not in present]
        names, places = {share.name for share in gone}, {share.place for share in gone}
        earlier_keys = {share.name: key for key, share in zip(_keys(last), last.shares, strict=True)}
        for key, share in zip(_keys(stage), stage.shares, strict=True):
            # A corrected source has other content now, so its name alone leads to where it stood.
            earlier_key = earlier_keys[share.name] if share.name in corrected else key
            if earlier := standing.get(earlier_key):
                shares.append(replace(share, number=earlier.number, offset=earlier.offset))
            elif share.name in names or share.place in places:
                raise UserError(
                    f"The source {share.name} holds other data than it did in the run that this branches from, so it "
                    "cannot go on from where it was. Give new files as a source of their own, with another name: "
                    "NAME=PATH."
                )
            else:
                number += 1
                shares.append(replace(share, number=number, offset=0))
        return replace(self, stages=[*self.stages, BlendStage(samples, shares)])


def _keys(stage: BlendStage) -> list[tuple[str, int]]:
    seen, keys = Counter[str](), []
    for share in stage.shares:
        keys.append((share.identity, seen[share.identity]))
        seen[share.identity] += 1
    return keys
