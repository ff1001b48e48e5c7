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
from primus_hybrid.launch.coordinator import BRIEF_SECONDS, LOST_SECONDS, Coordinator
from primus_hybrid.launch.orders import Order, Phase, Report, as_note
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.launch.owner import RunOwner
from primus_hybrid.launch.ranks import LocalRanks
from primus_hybrid.launch.rendezvous import Rendezvous, Stopwatch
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


class _Signals:
    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self._first_at = 0.0
        self.stop_at_once = True
        """True between attempts, when there is nothing to save."""

    def note(self, number: signal.Signals) -> None:
        if self.stop_at_once:
            self.stop_at_once = False
            raise Stopped(number.name)
        if self.first == number == signal.SIGINT and time.monotonic() > self._first_at + 1:
            raise KeyboardInterrupt
        if not self.first:
            self.first, self._first_at = number, time.monotonic()


class Launcher:
    def __init__(
        self, job: Job, rendezvous: Rendezvous, coordinator: Coordinator | None, signals: _Signals, start_method: str
    ) -> None:
        """Only the first node has a coordinator."""
        self.job, self.rendezvous, self.coordinator = job, rendezvous, coordinator
        self.signals, self.start_method = signals, start_method
        self.report = self._new_report()

    def _new_report(self) -> Report:
        return Report(this_host(), [self.job.topology.nodes, self.job.topology.local_ranks])

    def _exchange(self) -> Order | None:
        """Says how this node stands, and gives the order for it if there is one."""
        if self.coordinator:
            reports = {node: Report.read(*heard) for node, heard in self.rendezvous.notes().items()}
            order = self.coordinator.advance({0: self.report} | reports)
            self.rendezvous.post(as_note(order))
        else:
            self.rendezvous.post(as_note(self.report))
            note, silence = self.rendezvous.notes().get(0, (None, 0))
            order = Order.read(note) if note and silence < LOST_SECONDS else Order()
        return order if self.report.ticket in order.tickets else None

    def _await_first_order(self) -> Order:
        clock, topology = Stopwatch(), self.job.topology
        # The first node may be waiting for others, or downloading a checkpoint. If so, it has a limit of its own.
        patience, heard_at = max(self.job.config.parallel.timeout_seconds, 10), 0.0
        while not (order := self._exchange()):
            time.sleep(POLL_SECONDS)
            if self.coordinator or self.rendezvous.notes().get(0, (None, LOST_SECONDS))[1] < BRIEF_SECONDS:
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
            "MASTER_ADDR": self.rendezvous.host,
            "MASTER_PORT": self.rendezvous.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": attempt,
        }
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ} | {name: str(it) for name, it in own.items()}

    def _watch(self, ranks: LocalRanks) -> None:
        if self.signals.first and not self.report.is_signalled:
            self.report = replace(self.report, is_signalled=True)
            ranks.pass_on(self.signals.first)
        ranks.poll()
        self.report = replace(self.report, outcome=ranks.outcome, is_overdue=ranks.are_overdue())
        if self.coordinator and ranks.times:
            self.coordinator.owner.account(ranks.times)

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
            self.signals.stop_at_once = False
            outcome = Outcome(Kind.STOPPED_IN_START_UP, str(stopped))
            return self.coordinator.owner.finish(outcome) if self.coordinator else outcome

    def _run_attempts(self) -> Outcome:
        while True:
            order = self._await_first_order()
            self.signals.stop_at_once = False
            try:
                if order.phase != Phase.LEAVE:
                    order = self._run_attempt(order.attempt)
                if order.outcome:
                    return order.outcome
            except _FirstNodeLost:
                log.warn(f"Node 0 was lost. Node {self.job.topology.node} waits for it to be started again.")
            self.signals.stop_at_once = True
            if self.signals.first:
                raise Stopped(self.signals.first.name)
            self.report = self._new_report()

    def leave(self) -> None:
        """The first node stays until the others have heard how the job ended."""
        if not self.coordinator:
            self.rendezvous.post(as_note(replace(self.report, has_left=True)))
            return
        deadline = time.monotonic() + LOST_SECONDS
        while self.coordinator.order.phase == Phase.LEAVE and time.monotonic() < deadline:
            reports = [Report.read(*heard) for heard in self.rendezvous.notes().values()]
            told = [report for report in reports if report.ticket in self.coordinator.order.tickets]
            if all(report.has_left or report.silence > BRIEF_SECONDS for report in told):
                return
            time.sleep(POLL_SECONDS)


def run_attempts(job: Job) -> Outcome:
    _raise_open_files_limit()
    start_method = _start_method(job)
    signals = _Signals()
    # The handler is the last to go, so that a signal during the clean-up cannot hide how the job has ended.
    with on_stop_signal(signals.note), log.on_stdout(), contextlib.ExitStack() as stack:
        rendezvous = stack.enter_context(Rendezvous(job.topology))
        coordinator = Coordinator(job, stack.enter_context(RunOwner(job))) if job.topology.node == 0 else None
        launcher = Launcher(job, rendezvous, coordinator, signals, start_method)
        outcome = launcher.run()
        launcher.leave()
    return outcome
