"""One node's launcher. It runs one attempt after another, as the first node orders, until the job ends."""

import contextlib
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from primus_hybrid import bucket, log
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.errors import TransientError
from primus_hybrid.hardware.topology import this_host
from primus_hybrid.launch.coordinator import BRIEF_SECONDS, LOST_SECONDS, Coordinator, Order, Phase, Report, as_note
from primus_hybrid.launch.keeper import Keeper
from primus_hybrid.launch.meeting import Meeting, Stopwatch
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.launch.ranks import LocalRanks
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import Stopped, on_stop_signal

POLL_SECONDS = 0.05


class _FirstNodeLost(Exception):
    pass


def _raise_open_files_limit() -> None:
    """The first node's launcher holds a socket for every rank of the job, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # The hard limit may be above what the kernel allows.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _start_method(job: Job) -> str:
    """CPU ranks are forked, and so share one import of Megatron-Core. A bucket's client does not survive a fork."""
    if runs_on_gpu(job.config):
        return "spawn"
    if not (bucket.was_used() or job.config.checkpoint.remote_run_dir):
        import_megatron(cpu=True)
        return "fork"
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(["primus_hybrid.launch.preload"])
    forkserver.ensure_running()  # It dies with the thread that starts it.
    return "forkserver"


class Launcher:
    def __init__(self, job: Job, meeting: Meeting, coordinator: Coordinator | None, start_method: str) -> None:
        """Only the first node has a coordinator."""
        self.job, self.meeting, self.coordinator, self.start_method = job, meeting, coordinator, start_method
        self.report = self._new_report()
        self._signal: signal.Signals | None = None
        self._signalled_at = 0.0
        self._is_between_attempts = True

    def _new_report(self) -> Report:
        return Report(this_host(), [self.job.topology.nodes, self.job.topology.local_ranks])

    def note_signal(self, number: signal.Signals) -> None:
        if self._is_between_attempts:
            raise Stopped(number.name)
        if self._signal == number == signal.SIGINT and time.monotonic() > self._signalled_at + 1:
            raise KeyboardInterrupt
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()

    def _exchange(self) -> Order | None:
        """Says how this node stands, and gives the order for it if there is one."""
        if self.coordinator:
            reports = {node: Report.read(*heard) for node, heard in self.meeting.notes().items()}
            order = self.coordinator.advance({0: self.report} | reports)
            self.meeting.post(as_note(order))
        else:
            self.meeting.post(as_note(self.report))
            note, silence = self.meeting.notes().get(0, (None, 0))
            order = Order.read(note) if note and silence < LOST_SECONDS else Order()
        return order if self.report.ticket in order.tickets else None

    def _await_first_order(self) -> Order:
        clock, topology = Stopwatch(), self.job.topology
        # The first node may be waiting for others, or downloading a checkpoint. If so, it has a limit of its own.
        patience, heard_at = max(60 * self.job.config.parallel.distributed_timeout_minutes, 10), 0.0
        while not (order := self._exchange()):
            time.sleep(POLL_SECONDS)
            if self.coordinator or self.meeting.notes().get(0, (None, LOST_SECONDS))[1] < BRIEF_SECONDS:
                heard_at = clock.now()
            if clock.now() > heard_at + patience:
                raise TransientError(
                    f"The nodes did not meet at {topology.master}: node 0 did not answer in {patience:.0f} s. "
                    "Check MASTER_ADDR and MASTER_PORT."
                )
        return order

    def _await(self, phases: tuple[Phase, ...], between: Callable[[], None] = lambda: None) -> Order:
        """Until the order has another phase than these."""
        while True:
            between()
            order = self._exchange()
            if not order:
                raise _FirstNodeLost
            if order.phase not in phases:
                return order
            time.sleep(POLL_SECONDS)

    def _variables(self, attempt: int) -> dict[str, str]:
        """As torchrun sets them. A fork server has the environment of its own start, so this has all of it."""
        topology = self.job.topology
        own = {
            "WORLD_SIZE": topology.ranks,
            "LOCAL_WORLD_SIZE": topology.local_ranks,
            "GROUP_RANK": topology.node,
            "MASTER_ADDR": self.meeting.host,
            "MASTER_PORT": self.meeting.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": attempt,
        }
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ} | {name: str(it) for name, it in own.items()}

    def _watch(self, ranks: LocalRanks) -> None:
        if self._signal and not self.report.is_signalled:
            self.report = replace(self.report, is_signalled=True)
            ranks.pass_on(self._signal)
        self.report = replace(self.report, outcome=ranks.outcome(), is_overdue=ranks.are_overdue())
        if self.coordinator and ranks.times:
            self.coordinator.keeper.account(ranks.times)

    def _run_attempt(self, attempt: int) -> Order:
        self.report = replace(self.report, is_waiting=False)
        claim_file = self.coordinator.claim_file if self.coordinator else None
        with LocalRanks(self.job, claim_file, self._variables(attempt), self.start_method) as ranks:
            order = self._await((Phase.RUN,), lambda: self._watch(ranks))
            states = ranks.states() if order.phase == Phase.PROBE else []
            ranks.end(at_once=order.phase != Phase.END)
            self._watch(ranks)
        self.report = replace(self.report, ranks=states, has_ended=True)
        return self._await((Phase.PROBE, Phase.END))

    def run(self) -> Outcome:
        try:
            return self._run_attempts()
        except Stopped as stopped:
            self._is_between_attempts = False
            outcome = Outcome(Kind.STOPPED_IN_START_UP, str(stopped))
            return self.coordinator.keeper.finish(outcome) if self.coordinator else outcome

    def _run_attempts(self) -> Outcome:
        while True:
            order = self._await_first_order()
            self._is_between_attempts = False
            try:
                if order.phase != Phase.LEAVE:
                    order = self._run_attempt(order.attempt)
                if order.outcome:
                    return order.outcome
            except _FirstNodeLost:
                log.warn(f"Node 0 was lost. Node {self.job.topology.node} waits for it to be started again.")
            self._is_between_attempts = True
            if self._signal:
                raise Stopped(self._signal.name)
            self.report = self._new_report()

    def leave(self) -> None:
        """The first node stays until the others have heard how the job ended."""
        if not self.coordinator:
            self.meeting.post(as_note(replace(self.report, has_left=True)))
            return
        deadline = time.monotonic() + LOST_SECONDS
        while self.coordinator.order.phase == Phase.LEAVE and time.monotonic() < deadline:
            reports = [Report.read(*heard) for heard in self.meeting.notes().values()]
            told = [report for report in reports if report.ticket in self.coordinator.order.tickets]
            if all(report.has_left or report.silence > BRIEF_SECONDS for report in told):
                return
            time.sleep(POLL_SECONDS)


def run_attempts(job: Job) -> Outcome:
    _raise_open_files_limit()
    start_method = _start_method(job)
    with contextlib.ExitStack() as stack:
        meeting = stack.enter_context(Meeting(job.topology))
        coordinator = Coordinator(job, stack.enter_context(Keeper(job))) if job.topology.node == 0 else None
        launcher = Launcher(job, meeting, coordinator, start_method)
        stack.enter_context(log.on_stdout())
        stack.enter_context(on_stop_signal(launcher.note_signal))
        outcome = launcher.run()
        launcher.leave()
        return outcome
