"""One attempt's ranks on this node: starting them with torch's elastic launcher, watching them, and ending them."""

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import psutil

from primus_hybrid.hardware.topology import this_host
from primus_hybrid.launch.children import kill_with_children
from primus_hybrid.launch.hangs import RankState, main_thread_of
from primus_hybrid.launch.outcome import Kind, Outcome, first_cause
from primus_hybrid.launch.rank_process import COLLECTIVES, DUMP_STACK, EXPECT, OUTCOME, TIMES, TRAINS, rank_main
from primus_hybrid.launch.rendezvous import Stopwatch
from primus_hybrid.run.attempts import Times
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import STOP_SIGNALS

ANSWER_SECONDS = 3
REAP_SECONDS = 0.2
"""Enough for torch to see which rank has died first."""
UNWIND_SECONDS, LAST_UNWIND_SECONDS = 3, 30
"""After one rank has failed, the others may close their logs for so long: before a restart, and before the end."""
EXIT_SECONDS = 30
"""A killed rank that hangs in a driver may never be gone."""
Collectives = tuple[dict[str, int], list[dict[str, Any]]]


class _Rank:
    def __init__(self, number: int, limit: float) -> None:
        self.number, self.pid = number, 0
        self.pipe, self.its_pipe = multiprocessing.Pipe()
        self.stack_pipe, self.its_stack_pipe = multiprocessing.Pipe(duplex=False)
        self.doing, self.limit, self.deadline = "start-up", limit, limit
        self.trains = False
        self.outcome: Outcome | None = None
        self.collectives: Collectives | None = None

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def stack(self) -> str:
        dump = b""
        while self.stack_pipe.poll(0.2 if dump else ANSWER_SECONDS):
            dump += os.read(self.stack_pipe.fileno(), 1 << 16)
        return main_thread_of(dump.decode(errors="replace"))

    def state(self, collectives: Collectives | None) -> RankState:
        has_timed_out = self.outcome is not None and self.outcome.kind == Kind.HANG
        place = self.number, this_host(), self.doing, self.limit
        return RankState(*place, self.stack(), collectives is not None, has_timed_out, *(collectives or ({}, [])))

    def close(self) -> None:
        for pipe in (self.pipe, self.its_pipe, self.stack_pipe, self.its_stack_pipe):
            pipe.close()


def _death(rank: _Rank, exit_code: int) -> Outcome:
    """Of a rank that has left no word."""
    host = this_host()
    if exit_code >= 0:
        return Outcome(Kind.FAILURE, f"Rank {rank.number} on {host} exited with the status {exit_code}.", host)
    number = signal.Signals(-exit_code)
    if number in STOP_SIGNALS and not rank.trains:
        return Outcome(Kind.STOPPED_IN_START_UP, number.name)
    cause = " The system does that when it runs out of memory." if number == signal.SIGKILL else ""
    return Outcome(Kind.FAILURE, f"Rank {rank.number} on {host} was killed by {number.name}.{cause}", host)


def _silence_torch() -> None:
    """It would log each failure again, with a traceback of its own."""
    for name in [*logging.root.manager.loggerDict, "torch.distributed", "torch.multiprocessing"]:
        if name.startswith(("torch.distributed", "torch.multiprocessing")):
            logging.getLogger(name).setLevel(logging.CRITICAL)


class LocalRanks(contextlib.AbstractContextManager["LocalRanks"]):
    def __init__(self, job: Job, claim_file: str | None, variables: dict[str, str], start_method: str) -> None:
        """`variables` are those that all of them share."""
        first = job.topology.node * job.topology.local_ranks
        limit = job.config.parallel.timeout_seconds
        self._ranks = [_Rank(first + index, limit) for index in range(job.topology.local_ranks)]
        self._clock = Stopwatch()
        self.times: Times | None = None
        self._exit_codes: Future[dict[int, int]] = Future()
        """Of the rank that failed first, by its index, once all are gone."""
        self._failure: Outcome | None = None
        self._is_killed = False
        started: Future[dict[int, int]] = Future()
        # On the main thread torch would take the stop signals itself, and kill a rank that needs over 30 s to save.
        arguments = job, claim_file, variables, start_method, started
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()
        for index, pid in started.result().items():
            self._ranks[index].pid = pid

    def _run(self, job: Job, claim_file: str | None, variables: dict[str, str], method: str, started: Future) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

        _silence_torch()
        arguments, environments = {}, {}
        for index, rank in enumerate(self._ranks):
            arguments[index] = job, claim_file if rank.number == 0 else None, rank.its_pipe, rank.its_stack_pipe
            environments[index] = variables | {"RANK": str(rank.number), "LOCAL_RANK": str(index)}
        try:
            with tempfile.TemporaryDirectory(prefix="primus-hybrid-", ignore_cleanup_errors=True) as folder:
                logs = DefaultLogsSpecs(folder)
                context = start_processes("rank", rank_main, arguments, environments, logs, start_method=method)
                started.set_result(context.pids())
                result = context.wait(period=0.02)
            assert result
            self._exit_codes.set_result({index: failure.exitcode for index, failure in result.failures.items()})
        except BaseException as error:
            (self._exit_codes if started.done() else started).set_exception(error)

    def _read_messages(self) -> None:
        for rank in self._ranks:
            while rank.pipe.poll():
                kind, value = rank.pipe.recv()
                if kind == EXPECT:
                    rank.doing, rank.limit = value
                    rank.deadline = self._clock.now() + rank.limit
                elif kind == TRAINS:
                    rank.trains = True
                elif kind == TIMES:
                    self.times = value
                elif kind == OUTCOME:
                    rank.outcome = value
                elif kind == COLLECTIVES:
                    rank.collectives = value

    def _await(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
            self._read_messages()

    def _have_all_ended(self) -> bool:
        return all(rank.outcome or not psutil.pid_exists(rank.pid) for rank in self._ranks)

    @property
    def _are_done(self) -> bool:
        return all(rank.outcome and not rank.outcome.is_failure for rank in self._ranks)

    def poll(self) -> None:
        """Takes in their messages. If one has died, it ends the others."""
        is_one_gone = not all(psutil.pid_exists(rank.pid) for rank in self._ranks)
        self._read_messages()  # After the look, because a rank's last word comes before its exit.
        if is_one_gone and not self._are_done:
            self.end()

    @property
    def outcome(self) -> Outcome | None:
        """None while they work, and then the first cause that is known so far."""
        failures = [rank.outcome for rank in self._ranks if rank.outcome and rank.outcome.is_failure]
        if self._failure:
            failures.append(self._failure)
        if failures:
            return first_cause(failures)
        return self._ranks[0].outcome if self._are_done else None

    def are_overdue(self) -> bool:
        """One rank that may still be at a long task explains why the others wait."""
        now = self._clock.now()
        return all(rank.outcome or now > rank.deadline for rank in self._ranks)

    def pass_on(self, number: signal.Signals) -> None:
        """No step ends before every rank has begun it, so ranks that are still starting have nothing to save."""
        self._read_messages()
        if all(rank.trains or rank.outcome for rank in self._ranks):
            for rank in self._ranks:
                if not rank.outcome:
                    rank.send_signal(number)
        else:
            self._failure = Outcome(Kind.STOPPED_IN_START_UP, number.name)
            self._kill()

    def states(self) -> list[RankState]:
        """Of the ranks that still work."""
        working = [rank for rank in self._ranks if not (rank.outcome and rank.outcome.kind == Kind.DONE)]
        for rank in working:
            rank.pipe.send(None)
        self._await(lambda: all(rank.collectives for rank in working), ANSWER_SECONDS)
        answers = {rank: rank.collectives for rank in working}
        for rank in working:
            rank.send_signal(DUMP_STACK)
            rank.send_signal(signal.SIGCONT)
        return [rank.state(answer) for rank, answer in answers.items()]

    def _kill(self) -> None:
        self._is_killed = True
        for rank in self._ranks:
            if not self._exit_codes.done():
                kill_with_children(rank.pid)
        wait([self._exit_codes], EXIT_SECONDS)

    def _time_to_unwind(self) -> float:
        if not all(rank.trains for rank in self._ranks):
            return REAP_SECONDS
        is_final = any(rank.outcome and rank.outcome.kind in (Kind.MISTAKE, Kind.FATAL) for rank in self._ranks)
        return LAST_UNWIND_SECONDS if is_final else UNWIND_SECONDS

    def end(self, at_once: bool = False) -> None:
        if self._is_killed:
            return
        noticed_at = time.time()
        if self._are_done:
            wait([self._exit_codes], EXIT_SECONDS)
        elif not at_once:
            self._await(self._have_all_ended, self._time_to_unwind())
        gone = [index for index, rank in enumerate(self._ranks) if not psutil.pid_exists(rank.pid)]
        self._kill()
        self._read_messages()
        silent = [index for index in gone if not self._ranks[index].outcome]
        exit_codes = self._exit_codes.result() if self._exit_codes.done() else {}
        # torch names no rank that has exited with 0, and ends the others after one that it names.
        died = [index for index in silent if index in exit_codes or exit_codes.keys().isdisjoint(gone)]
        if died:
            self._failure = replace(_death(self._ranks[died[0]], exit_codes.get(died[0], 0)), at=noticed_at)

    def __exit__(self, *exception: object) -> None:
        self.end(at_once=True)
        self._thread.join(1)
        for rank in self._ranks:
            rank.close()
