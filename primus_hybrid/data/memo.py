"""What has been worked out about files, cached for as long as their paths, sizes and times stay the same."""

import contextlib
import hashlib
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

from primus_hybrid.bucket import Location, is_url
from primus_hybrid.data.storage import Place, object_stat
from primus_hybrid.scratch import default_cache_dir

READERS, BUCKET_READERS = 8, 16
"""On a network file system, most of a small read is waiting."""
MOST_ENTRIES = 100_000
SETTLED_NS = 10**9
"""A file that is younger might change again within one tick of its clock, so nothing is cached about it."""

Stamp = tuple[int, int | str, int] | None


def cache_folder(stated: str | Path | None) -> Path:
    return Path(stated or default_cache_dir()).expanduser() / "data"


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def stamp(path: Place) -> Stamp:
    """The time of the last change tells two nodes' own copies apart, even where `cp -p` has made them."""
    try:
        if isinstance(path, Location):
            return *object_stat(path), 0
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def cached(
    cache: Path, questions: Sequence[tuple[str, list[Stamp], object]], answer: Callable[[int], Any]
) -> list[Any]:
    """Each question is a path, the stamps of its files, and all else that the answer depends on.

    Of a node's processes that ask at once, one works the answers out. Without a writable cache, each does.
    """
    if not questions:
        return []
    paths = [f"/{path}" if is_url(path) else os.path.abspath(path) for path, _, _ in questions]
    keys = [digest([path, *rest]) for path, (_, *rest) in zip(paths, questions, strict=True)]
    file = cache / "known" / f"{digest(os.path.commonpath(paths))}.json"
    known = _read(file)
    if not known.keys() >= set(keys):
        with contextlib.ExitStack() as stack:
            draft = file.with_suffix(f".{socket.gethostname()}")
            with contextlib.suppress(OSError):
                stack.enter_context(FileLock(f"{draft}.lock"))
            known, settled = _read(file), time.time_ns() - SETTLED_NS
            missing = [at for at, key in enumerate(keys) if key not in known]
            with ThreadPoolExecutor(BUCKET_READERS if is_url(questions[0][0]) else READERS) as pool:
                new = dict(zip(missing, pool.map(answer, missing), strict=True))
            lasting = {keys[at]: new[at] for at in new if all(not it or it[2] < settled for it in questions[at][1])}
            if lasting:
                with contextlib.suppress(OSError):
                    draft.write_text(json.dumps(dict(list(_read(file).items())[-MOST_ENTRIES:]) | lasting))
                    draft.replace(file)
            known |= {keys[at]: value for at, value in new.items()}
    return [known[key] for key in keys]
