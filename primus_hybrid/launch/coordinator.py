"""The first node's decisions for a whole job: when an attempt begins, when it ends, why, and whether one follows."""

import dataclasses
import enum
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from primus_hybrid import log
from primus_hybrid.errors import RunError, TransientError, UserError
from primus_hybrid.launch.hangs import RankState, diagnosis
from primus_hybrid.launch.keeper import Keeper
from primus_hybrid.launch.meeting import Note, Stopwatch
from primus_hybrid.launch.outcome import Kind, Outcome, first_cause
from primus_hybrid.launch.restarts import RestartPolicy
from primus_hybrid.training.job import Job
from primus_hybrid.units import some

LOST_SECONDS, BRIEF_SECONDS = 30, 5
"""A node that is silent for the first is lost. The second is enough once ranks have failed, or before they start."""


def _outcome(note: Note | None) -> Outcome | None:
    return Outcome(**note | {"kind": Kind(note["kind"])}) if note else None


@dataclass(frozen=True)
class Report:
    """What each launcher says of itself."""

    host: str
    shape: list[int]
    """The nodes that it expects, and its own ranks."""
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    """New each time that it is ready for an attempt, so that no order for an earlier one is taken for its own."""
    is_waiting: bool = True
    is_signalled: bool = False
    is_overdue: bool = False
    outcome: Outcome | None = None
    ranks: list[RankState] = field(default_factory=list)
    has_ended: bool = False
    """Its ranks are gone."""
    has_left: bool = False
    silence: float = 0.0
    """The seconds since this was last heard."""

    @classmethod
    def read(cls, note: Note, silence: float) -> "Report":
        parts = {"outcome": _outcome(note["outcome"]), "ranks": [RankState(**state) for state in note["ranks"]]}
        return cls(**note | parts | {"silence": silence})


class Phase(enum.StrEnum):
    RUN = enum.auto()
    PROBE = enum.auto()
    """Ask the ranks where they are, and then end them."""
    END = enum.auto()
    RESTART = enum.auto()
    LEAVE = enum.auto()


@dataclass(frozen=True)
class Order:
    """What the first node says to the launchers that hold these tickets."""

    tickets: list[str] = field(default_factory=list)
    attempt: int = -1
    phase: Phase = Phase.RESTART
    outcome: Outcome | None = None
    """With `LEAVE`, how the job has ended."""

    @classmethod
    def read(cls, note: Note) -> "Order":
        return cls(**note | {"phase": Phase(note["phase"]), "outcome": _outcome(note["outcome"])})


def as_note(message: Report | Order) -> dict[str, Any]:
    return dataclasses.asdict(message)


class Coordinator:
    def __init__(self, job: Job, keeper: Keeper) -> None:
        self.topology, self.keeper, self.policy = job.topology, keeper, RestartPolicy(keeper)
        self.order = Order()
        self.claim_file: str | None = None
        self._patience = max(60 * job.config.parallel.distributed_timeout_minutes, 10)
        self._clock, self._waiting_since = Stopwatch(), 0.0
        self._hosts: list[str] = []
        self._own_failure: Outcome | None = None

    def advance(self, reports: dict[int, Report]) -> Order:
        """`reports` are by node, and include the first one's own."""
        if self.order.phase == Phase.RESTART:
            try:
                self._begin_if_all_are_here(reports)
            except (UserError, RunError) as error:
                self._leave(Outcome.of(error), reports)
        elif self.order.phase == Phase.RUN:
            self._watch(reports)
        elif self.order.phase in (Phase.PROBE, Phase.END):
            self._conclude_if_all_have_ended(reports)
        return self.order

    def _is_ready(self, report: Report | None) -> bool:
        if not (report and report.is_waiting) or report.ticket in self.order.tickets:
            return False
        return report.silence < BRIEF_SECONDS and not report.has_left

    def _begin_if_all_are_here(self, reports: dict[int, Report]) -> None:
        absent = [node for node in range(self.topology.nodes) if not self._is_ready(reports.get(node))]
        if absent:
            if self._clock.now() > self._waiting_since + self._patience:
                raise TransientError(
                    f"The nodes did not meet at {self.topology.master}: node {some(absent)} did not "
                    f"come in {self._patience:.0f} s. Check MASTER_ADDR, NNODES and NODE_RANK."
                )
            return
        for node, report in reports.items():
            if report.shape != reports[0].shape:
                raise UserError(
                    "The nodes differ: node 0 expects {} nodes of {} ranks, and node {} expects {} of {}. Give every "
                    "node the same NNODES and GPUS_PER_NODE.".format(*reports[0].shape, node, *report.shape)
                )
        self.keeper.claim_folder()
        self.policy.require_hope()
        self.claim_file = self.keeper.begin_attempt()
        members = [reports[node] for node in range(self.topology.nodes)]
        self._hosts, self._own_failure = [report.host for report in members], None
        self.order = Order([report.ticket for report in members], self.order.attempt + 1, Phase.RUN)

    def _lost(self, reports: dict[int, Report], seconds: float) -> list[int]:
        tickets = self.order.tickets
        return [node for node, it in reports.items() if it.ticket != tickets[node] or it.silence > seconds]

    def _watch(self, reports: dict[int, Report]) -> None:
        try:
            self.keeper.check()
        except (UserError, RunError) as error:
            self._own_failure = Outcome.of(error)
        kinds = [report.outcome.kind for report in reports.values() if report.outcome]
        has_failed = any(kind not in (Kind.DONE, Kind.HANG) for kind in kinds)
        if has_failed or self._own_failure or self._lost(reports, LOST_SECONDS) or kinds == [Kind.DONE] * len(reports):
            self.order = replace(self.order, phase=Phase.END)
        elif Kind.HANG in kinds or all(report.is_overdue for report in reports.values()):
            self.order = replace(self.order, phase=Phase.PROBE)

    def _cause(self, reports: dict[int, Report], lost: list[int]) -> Outcome:
        present = [report for node, report in reports.items() if node not in lost]
        outcomes = [report.outcome for report in present if report.outcome]
        states = [state for report in present for state in report.ranks]
        if states:
            outcomes = [diagnosis(states)]
        if lost and [outcome.kind for outcome in outcomes] != [Kind.DONE] * len(present):
            host = self._hosts[lost[0]]
            outcomes.append(Outcome(Kind.BAD_NODE, f"Node {lost[0]} ({host}) was lost.", host))
        if self._own_failure:
            outcomes.append(self._own_failure)
        return first_cause(outcomes or [Outcome(Kind.LOST_CONTACT, "A node did not answer for a while.")])

    def _conclude_if_all_have_ended(self, reports: dict[int, Report]) -> None:
        lost = [node for node in self._lost(reports, BRIEF_SECONDS) if not self._has_ended(node, reports[node])]
        if not all(node in lost or report.has_ended for node, report in reports.items()):
            return
        outcome, has_trained = self._cause(reports, lost), self.keeper.has_trained
        self.keeper.end_attempt(outcome)
        is_signalled = any(report.is_signalled for report in reports.values())
        last_word = self.policy.last_word(outcome, has_trained, is_signalled)
        if last_word:
            self._leave(last_word, reports)
            return
        limit = self.keeper.config.parallel.max_restarts
        count = f"{self.policy.restarts}" if limit is None else f"{self.policy.restarts} of {limit}"
        log.warn(f"The ranks start again from the last checkpoint (restart {count}). {outcome.message}")
        self.order, self._waiting_since = replace(self.order, phase=Phase.RESTART), self._clock.now()

    def _has_ended(self, node: int, report: Report) -> bool:
        return report.ticket == self.order.tickets[node] and report.has_ended

    def _leave(self, outcome: Outcome, reports: dict[int, Report]) -> None:
        """A launcher that has been started again meanwhile leaves too."""
        tickets = [*self.order.tickets, *(report.ticket for report in reports.values())]
        self.order = Order(tickets, self.order.attempt, Phase.LEAVE, self.keeper.finish(outcome))
