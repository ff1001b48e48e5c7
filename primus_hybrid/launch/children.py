"""Child processes. None outlives the block that started it, and nor do its own children."""

import contextlib
import ctypes
import multiprocessing
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

PR_SET_PDEATHSIG = 1
EXIT_SECONDS = 5
"""A killed process that hangs in a driver may never be gone."""


def tie_to_parent() -> None:
    """A child's first call. It then dies if its parent is killed, and tells that parent nothing of its own signals."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.set_wakeup_fd(-1)


def kill_with_children(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _run_tied(function: Callable[..., None], *arguments: Any) -> None:
    tie_to_parent()
    function(*arguments)


@contextlib.contextmanager
def child_function(function: Callable[..., None], *arguments: Any, spawn: bool = False) -> Iterator[BaseProcess]:
    """Runs in a fork, or with `spawn` in a new interpreter, which a GPU or a bucket needs."""
    context: Any = multiprocessing.get_context("spawn" if spawn else "fork")
    child = context.Process(target=_run_tied, args=(function, *arguments))
    child.start()
    try:
        yield child
    finally:
        if child.is_alive():
            kill_with_children(child.pid)
            child.join(EXIT_SECONDS)


@contextlib.contextmanager
def child_command(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen]:
    """The options are `Popen`'s."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    try:
        yield child
    finally:
        if child.poll() is None:
            kill_with_children(child.pid)
            child.wait()
