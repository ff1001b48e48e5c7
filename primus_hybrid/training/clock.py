"""The time of a step, as the logged speeds count it, and the sums from which `report` works out the goodput."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from primus_hybrid.run.attempts import Times


class StepClock:
    """Each lap begins where the last one ended, so no time between two steps is lost unless the clock is paused."""

    def __init__(self, step: int) -> None:
        self.times = Times(time.time(), step, step)
        self._began = time.perf_counter()
        self._first_lap = 0.0

    def lap(self, step: int, data_wait: float) -> float:
        """The seconds since the last lap, less the pauses. They include the wait for the step's data."""
        now, times = time.perf_counter(), self.times
        seconds, self._began = now - self._began, now
        work = max(seconds - data_wait, 0)
        if step == times.first_step + 1:
            self._first_lap = work
        elif step == times.first_step + 2:
            times.warm_up = max(self._first_lap - work, 0)
            times.steps -= times.warm_up
        times.steps += work
        times.data_wait += seconds - work
        times.last_step = step
        return seconds

    @contextlib.contextmanager
    def paused(self, purpose: Literal["saves", "evaluation"]) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._began += seconds
        setattr(self.times, purpose, getattr(self.times, purpose) + seconds)
