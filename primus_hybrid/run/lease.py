"""The lease on a run in a bucket, which keeps two jobs from writing to it.

It is one object, which its holder rewrites every few seconds, and only if no one else has written it since.
"""

import contextlib
import json
import threading
import time
import uuid
from typing import NamedTuple

from primus_hybrid import log
from primus_hybrid.bucket import Conflict, Location
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run.claim import STALE_SECONDS

LEASE = ".lease.json"


class LeaseLost(RunError):
    pass


class Holder(NamedTuple):
    folder: str
    """The id of the run folder that it uploads."""
    host: str
    process: str
    is_active: bool
    nonce: str
    """S3's ETag is a hash of the content, so each renewal must differ."""


class Lease:
    def __init__(self, place: Location, host: str) -> None:
        self._run, self._object, self._host = place, place / LEASE, host
        self._process, self._folder = uuid.uuid4().hex, ""
        self._e_tag: str | None = None
        """Of our own last write."""
        self._free_tag: str | None = None
        """Of the lease that `await_free` found free."""
        self._lock = threading.Lock()
        self._is_held = self.was_taken = False

    def _read(self) -> tuple[Holder | None, str | None]:
        try:
            content, e_tag = self._object.read()
            return Holder(**json.loads(content)), e_tag
        except FileNotFoundError:
            return None, None
        except (ValueError, TypeError):
            raise UserError(f"{self._object} is not a lease of ours. Give another remote_run_dir.") from None

    def _in_use(self, holder: Holder | None) -> UserError:
        host = f" on {holder.host}" if holder else ""
        return UserError(f"Another job{host} is using {self._run}. Stop it, or give another remote_run_dir.")

    def await_free(self, folder: str) -> str | None:
        """Gives the folder that held it last. A job on the same folder has ended, because this one has claimed that."""
        holder, self._free_tag = self._read()
        if holder and holder.is_active and holder.folder != folder and holder.process != self._process:
            log.note(f"A job on {holder.host} has held {self._run}. Waiting {STALE_SECONDS} s for a sign of it.")
            deadline, first = time.monotonic() + STALE_SECONDS, holder
            while holder == first and time.monotonic() < deadline:
                time.sleep(0.5)
                holder, self._free_tag = self._read()
            if holder and holder.is_active and holder != first:
                raise self._in_use(holder)
        return holder.folder if holder else None

    def take(self, folder: str) -> None:
        """Follows `await_free`."""
        with self._lock:
            self._folder = folder
            if not self._is_held:
                self._e_tag = self._free_tag
            if not self._write(is_active=True):
                raise self._in_use(self._read()[0])
            self.was_taken = True

    def renew(self) -> None:
        with self._lock:
            if not (self._is_held and self._write(is_active=True)):
                raise LeaseLost(f"Another job has taken over {self._run}, so this one ends. Its own folder is whole.")

    def release(self) -> None:
        """A lease that cannot be released runs out."""
        with self._lock, contextlib.suppress(UserError, RunError):
            if self._is_held:
                self._write(is_active=False)
                self._is_held = False

    def _write(self, is_active: bool) -> bool:
        """Gives whether the lease is ours."""
        holder = Holder(self._folder, self._host, self._process, is_active, uuid.uuid4().hex)
        try:
            self._e_tag = self._object.write_if(json.dumps(holder._asdict()).encode(), self._e_tag)
            self._is_held = True
        except (Conflict, FileNotFoundError):
            # An earlier write of ours may have arrived although its answer did not.
            found, e_tag = self._read()
            self._is_held = found is not None and found.process == self._process
            self._e_tag = e_tag if self._is_held else self._e_tag
        return self._is_held
