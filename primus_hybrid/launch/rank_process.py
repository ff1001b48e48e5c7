"""A rank as a child of our launcher, to which it reports through a pipe."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from primus_hybrid.hardware.topology import this_host
from primus_hybrid.launch.children import tie_to_parent
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.launch.rank import run_here
from primus_hybrid.run.attempts import Times
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import STOP_SIGNALS

DUMP_STACK = signal.SIGUSR2
EXPECT, TRAINS, TIMES, OUTCOME, COLLECTIVES = "expect", "trains", "times", "outcome", "collectives"
"""The kinds of message."""


class LauncherPipe:
    """The rank's `Supervisor`."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self._has_trained = False
        threading.Thread(target=self._answer, daemon=True).start()

    def send(self, kind: str, value: Any = None) -> None:
        with self._lock:
            self._pipe.send((kind, value))

    def _answer(self) -> None:
        """The launcher asks one thing, and only after a hang."""
        try:
            self._pipe.recv()
        except (EOFError, OSError):
            os._exit(1)  # The launcher is gone, and a fork server may have outlived it.
        from primus_hybrid.compat.flight_recorder import collectives

        self.send(COLLECTIVES, collectives())

    def expect(self, doing: str, seconds: float) -> None:
        self.send(EXPECT, (doing, seconds))

    def on_training(self) -> None:
        self._has_trained = True
        self.send(TRAINS)

    def on_stop_signal(self, number: int, frame: Any) -> None:
        """Outside the training loop. Before it a rank has nothing to save, and after it the rank is about to end."""
        if not self._has_trained:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def account(self, times: Times) -> None:
        self.send(TIMES, times)


def _prepare_process(job: Job) -> None:
    if "OMP_NUM_THREADS" not in os.environ and job.topology.local_ranks > 1:
        import torch

        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // job.topology.local_ranks, 1))
    if "megatron.core" in sys.modules:
        from primus_hybrid.compat.megatron import forget_inherited_groups

        forget_inherited_groups()


def rank_main(job: Job, claim_file: str | None, pipe: Connection, stack_pipe: Connection) -> None:
    # A killed launcher must not leave ranks behind that go on writing to the run folder.
    tie_to_parent()
    launcher = LauncherPipe(pipe)
    for number in STOP_SIGNALS:
        signal.signal(number, launcher.on_stop_signal)
    faulthandler.register(DUMP_STACK, stack_pipe.fileno())
    try:
        _prepare_process(job)
        outcome = run_here(job, claim_file, launcher)
    except SystemExit as call:
        outcome = Outcome(Kind.FATAL, f"A callback has called exit({call.code!r}). `training.stop()` saves first.")
    except Exception:
        host = this_host()
        message = f"Rank {os.environ['RANK']} failed on {host}:\n{traceback.format_exc().rstrip()}"
        outcome = Outcome(Kind.FAILURE, message, host)
    sys.stdout.flush()
    launcher.send(OUTCOME, outcome)
    if outcome.kind in (Kind.HANG, Kind.LOST_CONTACT):
        threading.Event().wait()  # The fault is another rank's, whose exit must be the first that the launcher sees.
    if outcome.is_failure:
        os._exit(1)
