"""The time of a step, as the logged speeds count it."""

import contextlib
import time
from collections.abc import Iterator


class StepClock:
    """Each lap begins where the last one ended, so no time between two steps is lost unless the clock is paused."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap, less the pauses."""
        now = time.perf_counter()
        seconds, self._began = now - self._began, now
        return seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began
