"""How long each part of a rank's work may take before it counts as hung."""

import math
import time
from typing import Protocol

from primus_hybrid.config.schema import ParallelConfig
from primus_hybrid.run.attempts import Times

LONGEST_STEPS = 5
"""A step may take this many times the longest before it."""


class Supervisor(Protocol):
    """Whoever watches a rank. One that is stuck in a kernel or a collective cannot raise by itself."""

    def expect(self, doing: str, seconds: float) -> None:
        """The next call comes within so many seconds, unless the rank has hung."""

    def on_training(self) -> None:
        """From now on a stop signal saves."""

    def account(self, times: Times) -> None:
        """Only the leading rank calls this."""


class Watchdog:
    def __init__(self, settings: ParallelConfig, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._floor, self._ceiling = settings.min_hang_seconds, settings.timeout_seconds
        self._longest_step: float | None = None
        self._steps = 0
        self._most_tokens = 1
        self._step_began = 0.0
        self._before = self._now = "start-up", self._ceiling

    def _expect(self, doing: str, seconds: float) -> None:
        self._before, self._now = self._now, (doing, seconds)
        self.supervisor.expect(doing, seconds)

    def beat(self, doing: str) -> None:
        """For work that may take long, such as a save."""
        self._expect(doing, self._ceiling)

    def lift_limit(self, doing: str) -> None:
        self._expect(doing, math.inf)

    def go_back(self) -> None:
        """To the work before the last `beat`."""
        self._expect(*self._before)

    def begin_step(self, step: int, tokens: int = 1) -> None:
        """A step with more tokens than any before may take that much longer."""
        if self._longest_step is not None and tokens > self._most_tokens:
            self._longest_step *= tokens / self._most_tokens
        self._most_tokens = max(self._most_tokens, tokens)
        longest = self._longest_step
        seconds = self._ceiling if longest is None else max(LONGEST_STEPS * longest, self._floor)
        self._expect(f"step {step}", min(seconds, self._ceiling))
        self._step_began = time.monotonic()

    def end_step(self) -> None:
        """The first step of a launch says nothing about the others, because it compiles and tunes."""
        self._steps += 1
        if self._steps > 1:
            self._longest_step = max(self._longest_step or 0, time.monotonic() - self._step_began)
