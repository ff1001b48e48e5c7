"""Brings each matrix whole to one rank, and what that rank makes of it back to all that hold a part."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus_hybrid.optim.shard import FlatRange
from primus_hybrid.shapes import TensorSpec
from primus_hybrid.shapes.optimizer import ROUND_VALUES

Parts = list[tuple[int, str, FlatRange]]
"""The other rank, the matrix, and which of its values travel."""


@dataclass
class Round:
    """One rank's part in it. Each list is sorted by rank, and in the same order at both ends."""

    sent: Parts = field(default_factory=list)
    received: Parts = field(default_factory=list)
    handed_back: Parts = field(default_factory=list)
    taken_back: Parts = field(default_factory=list)


def _schedule(holders: dict[str, dict[int, FlatRange]], specs: dict[str, TensorSpec]) -> Iterator[tuple[str, int, int]]:
    """Each matrix's owner and round. The owner is the least busy of the ranks that hold some of it."""
    work, latest = Counter[int](), Counter[int]()
    loads: dict[int, Counter[tuple[str, int]]] = defaultdict(Counter)
    for name in sorted(holders, key=lambda name: (specs[name].shape, name), reverse=True):
        rows, columns = specs[name].shape
        owner = min(holders[name], key=work.__getitem__)
        work[owner] += rows * columns * min(rows, columns)
        needs = {("whole", owner): rows * columns} | {("own", rank): it.size for rank, it in holders[name].items()}
        for number in count(latest[owner]):
            if all(not loads[number][key] or loads[number][key] + size <= ROUND_VALUES for key, size in needs.items()):
                break
        loads[number].update(needs)
        latest[owner] = number
        yield name, owner, number


class Exchange:
    def __init__(self, own: dict[str, FlatRange], specs: dict[str, TensorSpec], group: dist.ProcessGroup) -> None:
        """`own` is what this rank holds. The ranks of `group` hold all of those matrices between them."""
        self.specs, self.group = specs, group
        of_ranks: list[Any] = [own] * group.size()
        if group.size() > 1:
            dist.all_gather_object(of_ranks, own, group)
        holders: dict[str, dict[int, FlatRange]] = defaultdict(dict)
        for rank, places in enumerate(of_ranks):
            for name, place in places.items():
                holders[name][rank] = place
        rounds: dict[int, Round] = defaultdict(Round)
        for name, owner, number in _schedule(holders, specs):
            self._enter(rounds[number], name, owner, holders[name])
        self.rounds = [rounds[number] for number in sorted(rounds)]
        for parts in (parts for round_ in self.rounds for parts in vars(round_).values()):
            parts.sort(key=lambda part: part[0])

    def _enter(self, round_: Round, name: str, owner: int, places: dict[int, FlatRange]) -> None:
        here = self.group.rank()
        # Of the replicas that hold the same values, one sends them, and that is the owner if it can be.
        senders = {place: rank for rank, place in places.items()} | {places[owner]: owner}
        if here in places:
            round_.taken_back.append((owner, name, places[here]))
            if senders[places[here]] == here:
                round_.sent.append((owner, name, places[here]))
        if here == owner:
            round_.received += [(rank, name, place) for place, rank in senders.items()]
            round_.handed_back += [(rank, name, place) for rank, place in places.items()]

    def _sizes(self, parts: Parts) -> list[int]:
        sizes = [0] * self.group.size()
        for rank, _, place in parts:
            sizes[rank] += place.size
        return sizes

    def _swap(self, values: Tensor, leaving: Parts, arriving: Parts) -> tuple[Tensor, ...]:
        if self.group.size() > 1:
            sizes = self._sizes(arriving)
            arrived = values.new_empty(sum(sizes))
            dist.all_to_all_single(arrived, values, sizes, self._sizes(leaving), self.group)
            values = arrived
        return values.split([place.size for *_, place in arriving]) if arriving else ()

    def gather(self, round_: Round, values: Tensor) -> dict[str, Tensor]:
        """The matrices that this rank owns in this round. `values` are the parts of `round_.sent`, end to end."""
        matrices: dict[str, Tensor] = {}
        parts = self._swap(values, round_.sent, round_.received)
        for (_, name, place), part in zip(round_.received, parts, strict=True):
            if name not in matrices:
                matrices[name] = values.new_empty(self.specs[name].shape)
            views = place.views(matrices[name])
            for view, source in zip(views, part.split([view.numel() for view in views]), strict=True):
                view.copy_(source.view(view.shape))
        return matrices

    def scatter(self, round_: Round, matrices: dict[str, Tensor], empty: Tensor) -> tuple[Tensor, ...]:
        """The parts of `round_.taken_back`. `empty` has the matrices' type and device, for a rank that owns none."""
        views = (view.flatten() for _, name, place in round_.handed_back for view in place.views(matrices[name]))
        return self._swap(torch.cat([empty, *views]), round_.handed_back, round_.taken_back)
