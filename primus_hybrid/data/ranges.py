"""Objects in a bucket, read by ranges. Each request names the object's ETag, so a change cannot go unseen."""

import functools
import io
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from primus_hybrid import log
from primus_hybrid.bucket import CHUNK_BYTES, Conflict, Location, ObjectStat, Outage
from primus_hybrid.errors import JOB_ID, UserError

MOST_REQUESTS = 128
"""At once, in one process. Each holds a descriptor."""
THREADS = 64
PATIENCE_SECONDS = 300
RETRY_SECONDS = 3
_requests = threading.BoundedSemaphore(MOST_REQUESTS)


def at_once[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, for work that mostly waits for a bucket."""
    items = list(items)
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, items))


def patiently[Result](work: Callable[[], Result], seconds: float | None = None) -> Result:
    """Tries again during an outage, by default for some minutes."""
    seconds = seconds or PATIENCE_SECONDS
    deadline = None
    while True:
        try:
            return work()
        except Outage as outage:
            if deadline is None:
                deadline = time.monotonic() + seconds
                log.warn_at_once(f"{outage} Waiting for it, for up to {seconds:.0f} s.")
            if time.monotonic() >= deadline:
                raise
        time.sleep(RETRY_SECONDS)


def patiently_if_unattended[Result](work: Callable[[], Result], minutes: float) -> Result:
    """For a start. A restart or a scheduler's job waits, but a person who has typed a wrong endpoint hears at once."""
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return patiently(work, 60 * minutes) if is_restart or os.environ.get(JOB_ID) else work()


def _fetch(location: Location, stat: ObjectStat, start: int, stop: int) -> bytes:
    stop = min(stop, stat.size)
    try:
        with _requests:
            starts = range(start, stop, CHUNK_BYTES)
            return b"".join(location.read_range(at, min(at + CHUNK_BYTES, stop), stat.e_tag) for at in starts)
    except Conflict:
        raise UserError(f"{location} has changed while it was in use. Restore it.") from None
    except FileNotFoundError:
        raise UserError(f"{location} was deleted while it was in use. Restore it.") from None


class ObjectFile(io.RawIOBase):
    """For input that is read from end to end, which may take hours. So it waits out an outage."""

    def __init__(self, location: Location, stat: ObjectStat) -> None:
        self._location, self._stat, self._position = location, stat, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stat.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        data = patiently(lambda: _fetch(self._location, self._stat, start, start + len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Page:
    """Of the threads that want it at once, one fetches it."""

    def __init__(self, *cache_key: object) -> None:
        self.lock, self.content = threading.Lock(), b""


class PageCache:
    """Keeps the pages that were used last, of any objects."""

    def __init__(self, page_bytes: int, total_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._pages = functools.lru_cache(total_bytes // page_bytes)(_Page)

    def page(self, location: Location, stat: ObjectStat, number: int) -> bytes:
        page = self._pages(location.bucket, location.key, stat.e_tag, number)
        with page.lock:
            if not page.content:
                page.content = _fetch(location, stat, number * self.page_bytes, (number + 1) * self.page_bytes)
            return page.content


class ObjectBytes:
    """Is sliced like a mapped file. A slice takes one request, or none if it lies in a page that is cached."""

    def __init__(self, location: Location, stat: ObjectStat, cache: PageCache) -> None:
        self._location, self._stat, self._cache = location, stat, cache

    def __len__(self) -> int:
        return self._stat.size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        number, within = divmod(start, self._cache.page_bytes)
        if start < stop and within + stop - start <= self._cache.page_bytes:
            return self._cache.page(self._location, self._stat, number)[within : within + stop - start]
        return _fetch(self._location, self._stat, start, stop)
