"""Holding a run's folder: against other jobs, against a rename, and with all nodes seeing the same one.

Many shared file systems have no `flock`, or one that holds on a single node. So a job also keeps a claim file fresh.
"""

import contextlib
import errno
import fcntl
import os
import time
import uuid
from pathlib import Path
from typing import TextIO

import psutil

from primus_hybrid import log
from primus_hybrid.errors import RunError, TransientError, UserError
from primus_hybrid.run.folder import RunFolder

LOCK_GRACE_SECONDS = 3
"""The ranks of a job that was just killed need a moment to go."""
REFRESH_SECONDS, STALE_SECONDS = 5, 30
"""How often a claim is refreshed, and after how long without that it counts as a dead job's."""


class FolderLost(RunError):
    pass


def _in_use(run: RunFolder) -> UserError:
    return UserError(f"Another job is using {run}. Stop it, or give another run_dir.")


def _lock(lock: TextIO, run: RunFolder) -> None:
    deadline = time.monotonic() + LOCK_GRACE_SECONDS
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise _in_use(run) from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return None


def _process_table() -> str:
    """The same for processes that can see each other."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def _signature(pid: int) -> str:
    """Empty if no such process lives. The time of its start tells it from a later one with the same number."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{_process_table()} {pid} {process.create_time() - psutil.boot_time():.2f}"
    return ""


class HeldFolder(contextlib.AbstractContextManager["HeldFolder"]):
    """A run's folder by its identity and not by its name, so that a run which is renamed stays in one piece."""

    def __init__(self, run: RunFolder) -> None:
        self._named = run
        self._descriptor = os.open(run.path, os.O_RDONLY | os.O_DIRECTORY)
        self.lasting_path = Path(f"/proc/self/fd/{self._descriptor}")
        """Leads to the folder wherever it is, in this process."""

    def now(self) -> RunFolder:
        own = os.fstat(self._descriptor)
        for path in (self._named.path, self.lasting_path.readlink()):
            if path.exists() and os.path.samestat(path.stat(), own):
                return RunFolder(path)
        if not own.st_nlink:
            raise FolderLost(f"The run folder {self._named} was deleted, or moved to another disk, during the run.")
        # Another node renamed it, and this one has not learnt the new name.
        return RunFolder(self.lasting_path)

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)


class Claim(contextlib.AbstractContextManager["Claim"]):
    """Tries the folder, and holds it against other jobs for as long as this process lives and calls `refresh`."""

    def __init__(self, run: RunFolder) -> None:
        self.name = f".job-{uuid.uuid4().hex}"
        """Of a file that only this job has written, by which other nodes can know the folder."""
        with contextlib.ExitStack() as stack:
            try:
                run.checkpoints_folder.mkdir(parents=True, exist_ok=True)
                probe = run.checkpoints_folder / self.name
                probe.write_bytes(b"\0")
                probe.unlink()
                lock = stack.enter_context((run.path / ".lock").open("a"))
            except OSError as error:
                raise (TransientError if error.errno in (errno.EIO, errno.ESTALE) else UserError)(
                    f"Cannot write to run_dir {run}: {error.strerror}. Mend that, or give another."
                ) from None
            _lock(lock, run)
            self.folder = stack.enter_context(HeldFolder(run))
            self._file = self.folder.lasting_path / self.name
            # Before the look at the others, so that of two jobs which start at once neither misses the other.
            self._file.write_text(_signature(os.getpid()))
            stack.callback(self._file.unlink, missing_ok=True)
            for other in run.path.glob(".job-" + "?" * 32):
                if other.name != self.name:
                    self._remove_if_dead(other, run)
            self._release = stack.pop_all()

    def _remove_if_dead(self, other: Path, run: RunFolder) -> None:
        with contextlib.suppress(FileNotFoundError):  # Its job has ended meanwhile.
            signature = other.read_text()
            is_on_this_machine = signature.startswith(f"{_process_table()} ")
            if is_on_this_machine:
                is_alive = _signature(int(signature.split()[1])) == signature
            else:
                is_alive = self._is_refreshed(other)
            if is_alive:
                raise _in_use(run)
            other.unlink()

    def _is_refreshed(self, other: Path) -> bool:
        """Both files' times are the file server's, so the nodes' clocks need not agree."""
        first = _modified(other)
        if _modified(self._file) < first + STALE_SECONDS:
            log.note(f"A job on another machine has held the run folder. Waiting {STALE_SECONDS} s for a sign of it.")
        while _modified(self._file) < first + STALE_SECONDS:
            time.sleep(0.5)
            self.refresh()
            if _modified(other) != first:
                return True
        return False

    def refresh(self) -> bool:
        """False if the folder is gone, or another job has taken this one for dead."""
        try:
            os.utime(self._file)
        except FileNotFoundError:
            return False
        return True

    def __exit__(self, *exception: object) -> None:
        self._release.close()


def _modified(path: Path) -> float:
    """NFS asks its server only when a file is opened."""
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime
