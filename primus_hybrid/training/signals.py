"""Stopping a run on request, and stopping one that hangs."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    def handler(number: int, frame: Any) -> None:
        handle(signal.Signals(number))

    # Only the main thread may set handlers. A program that trains in another one handles its signals itself.
    wanted = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class Watchdog:
    """Ends the process when `beat` is not called in time. A rank stuck in a kernel or a collective cannot raise."""

    def __init__(self, minutes: float, report: Callable[[str], None]) -> None:
        self.minutes, self.report = minutes, report
        self._done = threading.Event()
        self.beat("start-up")

    def beat(self, doing: str) -> None:
        self._doing, self._deadline = doing, time.monotonic() + 60 * self.minutes

    def _watch(self) -> None:
        while not self._done.wait(max(self._deadline - time.monotonic(), 0)):
            if time.monotonic() >= self._deadline:
                self.report(timeout_message(self._doing, self.minutes))
                sys.stderr.flush()
                os._exit(1)

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()


def timeout_message(doing: str, minutes: float) -> str:
    return (
        f"Timeout: {doing} did not finish in {minutes:g} minutes, so a rank has hung or cannot be reached. The same "
        "command resumes from the last checkpoint; distributed_timeout_minutes sets the limit."
    )
