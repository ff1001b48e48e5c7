"""A rank with no launcher of ours above it: under torchrun, or in the program that called `train`."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
import traceback

from primus_hybrid.hardware.topology import this_host
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.launch.owner import RunOwner
from primus_hybrid.launch.rank import leads, notes_of_the_leader, run_here
from primus_hybrid.run.attempts import Times
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import Stopped, on_stop_signal


class _Timer(contextlib.AbstractContextManager["_Timer"]):
    """The rank's `Supervisor`. It cannot know what the other ranks are doing, so all work gets the long limit."""

    def __init__(self, minutes: float, owner: RunOwner | None) -> None:
        self._minutes, self._owner = minutes, owner
        self._doing, self._deadline = "start-up", math.inf
        self._thread, self._done = threading.get_ident(), threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def expect(self, doing: str, seconds: float) -> None:
        self._doing, self._deadline = doing, time.monotonic() + max(seconds, 60 * self._minutes)

    def on_training(self) -> None:
        pass

    def account(self, times: Times) -> None:
        if self._owner:
            self._owner.account(times)
            self._owner.check()

    def _watch(self) -> None:
        while not self._done.wait(1):
            if time.monotonic() > self._deadline:
                stack = "".join(traceback.format_stack(sys._current_frames()[self._thread], limit=6))
                print(
                    f"error: Timeout: {self._doing} did not finish in {self._minutes:g} minutes, so a rank has hung or "
                    "cannot be reached. The same command resumes from the last checkpoint; distributed_timeout_minutes "
                    f"sets the limit. Rank {os.environ.get('RANK', 0)} on {this_host()} is here:\n{stack}",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)

    def __exit__(self, *exception: object) -> None:
        self._done.set()


def run_in_process(job: Job) -> Outcome:
    minutes = job.config.parallel.distributed_timeout_minutes
    if not leads():
        with _Timer(minutes, None) as timer:
            return run_here(job, None, timer)
    with notes_of_the_leader(), contextlib.ExitStack() as last_to_go, RunOwner(job) as owner:
        owner.claim_folder()
        claim_file, outcome = owner.begin_attempt(), Outcome(Kind.FAILURE, "An exception ended it.")
        try:
            with _Timer(minutes, owner) as timer:
                outcome = run_here(job, claim_file, timer)
        except Stopped as stopped:
            outcome = Outcome(Kind.STOPPED_IN_START_UP, str(stopped))
        finally:
            owner.end_attempt(outcome)
        # Nothing is left to stop, and a signal must not pass for a clean end while the bucket lacks the checkpoint.
        last_to_go.enter_context(on_stop_signal(_interrupt_on_ctrl_c))
        return owner.finish(outcome)


def _interrupt_on_ctrl_c(number: signal.Signals) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
