"""Stopping a run on request."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from primus_hybrid.errors import TERMINATED, Terminated

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STUCK_SECONDS = 2
_handlers: list[Callable[[signal.Signals], None]] = []
"""The innermost last."""


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    def handler(number: int, frame: Any) -> None:
        handle(signal.Signals(number))

    # Only the main thread may set handlers. A program that trains in another one handles its signals itself.
    wanted = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in wanted}
    _handlers.append(handle)
    try:
        yield
    finally:
        _handlers.remove(handle)
        for number, previous in before.items():
            signal.signal(number, previous)


class Stopped(BaseException):
    """A stop signal came while there was nothing to save. It is no `Exception`, so that no library takes it for one."""


def _say_stopped(name: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"Stopped by {name} during start-up. Nothing is lost, and the same command goes on.", flush=True)


@contextlib.contextmanager
def stopping_at_once(may_exit: bool = False) -> Iterator[None]:
    """Inside, a stop signal ends the block, unless an inner `on_stop_signal` takes it. SIGTERM ends the program too.

    Python handles a signal only between calls into C, and one that waits for another node may last for minutes. With
    `may_exit`, the process then ends from another thread.
    """
    seen: list[signal.Signals] = []

    def stop(number: signal.Signals) -> None:
        seen.append(number)
        if len(seen) == 1:
            raise Stopped(number.name)

    def exit_if_stuck(pipe: int) -> None:
        with open(pipe, "rb", buffering=0) as numbers:
            for (number,) in iter(lambda: numbers.read(1), b""):
                if number not in STOP_SIGNALS:
                    continue
                time.sleep(STUCK_SECONDS)
                if _handlers and _handlers[-1].__code__ is stop.__code__:
                    _say_stopped(signal.Signals(number).name)
                    os._exit(TERMINATED if number == signal.SIGTERM else 0)

    with on_stop_signal(stop), contextlib.ExitStack() as stack:
        if may_exit and threading.current_thread() is threading.main_thread():
            heard, woken = os.pipe2(os.O_CLOEXEC)
            os.set_blocking(woken, False)
            stack.callback(os.close, woken)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(woken))
            threading.Thread(target=exit_if_stuck, args=(heard,), daemon=True).start()
        try:
            yield
        except Stopped as stopped:
            _say_stopped(str(stopped))
            if str(stopped) == signal.SIGTERM.name:
                raise Terminated from None
