"""Holding a run's folder: against other jobs, against a rename, and with all nodes seeing the same one."""

import contextlib
import errno
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from primus_hybrid import log
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run.folder import RunFolder

LOCK_GRACE_SECONDS = 3
"""The ranks of a job that was just killed need a moment to go."""


def _lock(lock: TextIO, run: RunFolder) -> None:
    deadline = time.monotonic() + LOCK_GRACE_SECONDS
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(f"Another job is using {run}. Stop it, or give another run_dir.") from None
            time.sleep(0.1)
        except OSError as error:
            # Lustre without its flock option. Better to train unguarded than not at all.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return log.note(f"{run} is on a file system without locks, so a second job on it would go unnoticed.")


@contextlib.contextmanager
def claim(run: RunFolder) -> Iterator[str]:
    """Tries the folder, and holds it against other jobs until the process ends, however that happens.

    Gives the name of a file in it that only this job has written, by which other nodes can know the folder.
    """
    claim_file = f".job-{uuid.uuid4().hex}"
    try:
        run.checkpoints_folder.mkdir(parents=True, exist_ok=True)
        probe = run.checkpoints_folder / claim_file
        probe.write_bytes(b"\0")
        probe.unlink()
        lock = (run.path / ".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write to run_dir {run}: {error.strerror}. Mend that, or give another.") from None
    with lock:
        _lock(lock, run)
        for left_by_a_kill in run.path.glob(".job-" + "?" * 32):
            left_by_a_kill.unlink()
        (run.path / claim_file).touch()
        try:
            yield claim_file
        finally:
            (run.path / claim_file).unlink(missing_ok=True)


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
            raise RunError(f"The run folder {self._named} was deleted, or moved to another disk, during the run.")
        # Another node renamed it, and this one has not learnt the new name.
        return RunFolder(self.lasting_path)

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)
