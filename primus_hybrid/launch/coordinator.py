"""The first node's decisions for a whole job: when an attempt begins, when it ends, why, and whether one follows."""

from dataclasses import replace

from primus_hybrid import log
from primus_hybrid.errors import RunError, TransientError, UserError
from primus_hybrid.launch.hangs import diagnosis
from primus_hybrid.launch.orders import Order, Phase, Report
from primus_hybrid.launch.outcome import Kind, Outcome, first_cause
from primus_hybrid.launch.owner import RunOwner
from primus_hybrid.launch.rendezvous import Stopwatch
from primus_hybrid.launch.restarts import RestartPolicy
from primus_hybrid.run.files import write_error
from primus_hybrid.training.job import Job
from primus_hybrid.units import some

LOST_SECONDS, BRIEF_SECONDS = 30, 5
"""A node that is silent for the first is lost. The second is enough once ranks have failed, or before they start."""


class Coordinator:
    def __init__(self, job: Job, owner: RunOwner) -> None:
        self.topology, self.owner, self.policy = job.topology, owner, RestartPolicy(owner)
        self.order = Order()
        self.claim_file: str | None = None
        self._patience = max(job.config.parallel.timeout_seconds, 10)
        self._clock, self._waiting_since = Stopwatch(), 0.0
        self._hosts: list[str] = []
        self._own_failure: Outcome | None = None
        self._is_signalled = self._has_trained = False

    def advance(self, reports: dict[int, Report]) -> Order:
        """`reports` are by node, and include the first one's own."""
        if self.order.phase == Phase.RESTART:
            try:
                self._begin_if_all_are_here(reports)
            except (UserError, RunError) as error:
                self._leave(Outcome.of(error), reports)
            except OSError as error:
                self._leave(Outcome.of(write_error(error, f"Cannot write to {self.owner.run}: {error}.")), reports)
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
        self.owner.claim_folder()
        self.policy.check_retry_budget()
        self.claim_file = self.owner.begin_attempt()
        members = [reports[node] for node in range(self.topology.nodes)]
        self._hosts, self._own_failure = [report.host for report in members], None
        self.order = Order([report.ticket for report in members], self.order.attempt + 1, Phase.RUN)

    def _lost(self, reports: dict[int, Report], seconds: float) -> list[int]:
        tickets = self.order.tickets
        return [node for node, it in reports.items() if it.ticket != tickets[node] or it.silence > seconds]

    def _watch(self, reports: dict[int, Report]) -> None:
        try:
            self.owner.check()
        except (UserError, RunError) as error:
            self._own_failure = Outcome.of(error)
        if any(report.is_signalled for report in reports.values()):
            self._is_signalled = True
            self.owner.note_stop_signal()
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
            outcomes = [diagnosis(states, self.owner.config.parallel.timeout_seconds)]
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
        outcome = self._cause(reports, lost)
        self._has_trained |= self.owner.has_trained
        self.owner.end_attempt(outcome)
        is_signalled = self._is_signalled or any(report.is_signalled for report in reports.values())
        final_outcome = self.policy.final_outcome(outcome, self._has_trained, is_signalled)
        if final_outcome:
            self._leave(final_outcome, reports)
            return
        limit = self.owner.config.parallel.max_restarts
        count = f"{self.policy.restarts}" if limit is None else f"{self.policy.restarts} of {limit}"
        log.warn(f"The ranks start again from the last checkpoint (restart {count}). {outcome.message}")
        self.order, self._waiting_since = replace(self.order, phase=Phase.RESTART), self._clock.now()

    def _has_ended(self, node: int, report: Report) -> bool:
        return report.ticket == self.order.tickets[node] and report.has_ended

    def _leave(self, outcome: Outcome, reports: dict[int, Report]) -> None:
        """A launcher that has been started again meanwhile leaves too."""
        tickets = [*self.order.tickets, *(report.ticket for report in reports.values())]
        self.order = Order(tickets, self.order.attempt, Phase.LEAVE, self.owner.finish(outcome))
