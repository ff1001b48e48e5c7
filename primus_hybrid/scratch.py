"""The cache, and the hidden folder in which a result is written before it moves into place."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from primus_hybrid.bucket import refuse_url

_CONTENTS = {
    *("lock", "result", "replaced"),
    *("bin", "idx", "sidecar", "checksums", "lengths", "pointers", "boundaries", "skipped"),
}
"""All that any release has put into one."""


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "primus-hybrid"


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        names = {path.name for path in folder.iterdir()}
        if names and names <= _CONTENTS:
            with (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_beside(result: Path) -> Iterator[Path]:
    """First removes those that killed attempts at the same result have left. A live attempt holds its folder's lock."""
    refuse_url(result, "The output")
    result.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{result.name}.partial-"
    for earlier in result.parent.glob(glob.escape(prefix) + "?" * 8):
        _remove_if_abandoned(earlier)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=result.parent) as name, Path(name, "lock").open("a") as lock:
        # Where the file system has no locks, nothing counts as abandoned either.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(name)
