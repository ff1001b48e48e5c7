"""Uploading in the background, through any outage."""

import math
import threading
import time

from primus_hybrid import log
from primus_hybrid.bucket import Location, Outage
from primus_hybrid.errors import RunError, TransientError, UserError
from primus_hybrid.run.checkpoints import Retention
from primus_hybrid.run.claim import REFRESH_SECONDS, HeldFolder
from primus_hybrid.run.lease import Lease, LeaseLost
from primus_hybrid.run.mirror import Mirror, Stamp, manifest_stamps
from primus_hybrid.run.remote import RemoteRun

POLL_SECONDS, RETRY_SECONDS, WARN_SECONDS = 1, 2, 600


class Uploader:
    """One for a job, whose folder may be lost and made again."""

    def __init__(self, place: Location, host: str, retention: Retention) -> None:
        self.place, self._lease = place, Lease(place, host)
        self._mirror = Mirror(place, self._lease, retention)
        self.fatal: UserError | RunError | None = None
        """Why the bucket is not this job's any more."""
        self._folder: HeldFolder | None = None
        self._busy = threading.Lock()
        """Held by whoever uses the folder or the mirror."""
        self._uploaded: dict[int, Stamp] = {}
        """The folder's checkpoints when the bucket last had them all."""
        self._progress_at, self._warned_at = time.monotonic(), -math.inf
        self._closed = threading.Event()
        for work in (self._keep_uploading, self._keep_the_lease):
            threading.Thread(target=work, daemon=True).start()

    def follow(self, folder: HeldFolder) -> None:
        """Uploads this folder from now on. First it gets the bucket's checkpoint, if that is newer than its own."""
        with self._busy:
            run = folder.now()
            try:
                self._mirror.restore(self._mirror.attach(run), run)
            except Outage as outage:
                if not (run.saved_steps() and run.remote_id_file.exists()):
                    raise
                self._warn(outage)
            self._folder, self._uploaded = folder, {}

    def let_go(self) -> None:
        with self._busy:
            self._folder = None

    def _warn(self, error: Exception) -> None:
        if time.monotonic() > self._warned_at + WARN_SECONDS:
            self._warned_at = time.monotonic()
            log.warn(f"The upload to {self.place} waits, and nothing is pruned until it goes on. {error}")

    def _note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def _advance(self) -> bool:
        """Gives whether there may be more to do."""
        if not self._folder:
            return False
        run = self._folder.now()
        checkpoints = manifest_stamps(run)
        if checkpoints == self._uploaded:
            return False
        if not self._lease.was_taken:  # The job began in an outage.
            try:
                self._mirror.attach(run, is_late=True)
            except UserError as error:
                raise LeaseLost(str(error)) from None
        if not self._mirror.advance(run, self._note_progress):
            self._uploaded = checkpoints
        return True

    def _keep_uploading(self) -> None:
        pause = POLL_SECONDS
        while not self.fatal and not self._closed.wait(pause):
            try:
                with self._busy:
                    pause = 0 if self._advance() else POLL_SECONDS
            except LeaseLost as error:
                self.fatal = error
            except Exception as error:  # Expired credentials and a lost folder may pass too.
                self._warn(error)
                pause = RETRY_SECONDS

    def _keep_the_lease(self) -> None:
        while not self.fatal and not self._closed.wait(REFRESH_SECONDS):
            try:
                if self._lease.was_taken:
                    self._lease.renew()
            except LeaseLost as error:
                self.fatal = None if self._closed.is_set() else error
            except (UserError, RunError):
                continue

    def finish(self, patience: float, last_step: int | None) -> None:
        """Returns when the bucket has all that was saved. It gives up after `patience` seconds of failures in a row."""
        self._note_progress()
        while not self.fatal:
            try:
                with self._busy:
                    has_it = self._upload_the_rest(last_step)
                break
            except LeaseLost as error:
                self.fatal = error
            except (UserError, TransientError, OSError) as error:
                if time.monotonic() > self._progress_at + patience:
                    raise TransientError(
                        f"The last checkpoint is not in {self.place}. {error} The same command uploads it."
                    ) from None
                self._warn(error)
                time.sleep(RETRY_SECONDS)
        if self.fatal:
            raise self.fatal
        if not has_it:
            raise TransientError(
                f"The checkpoint of step {last_step} was lost or damaged before it reached {self.place}. The same "
                "command goes on from the one before."
            )

    def _upload_the_rest(self, last_step: int | None) -> bool:
        """Gives whether the bucket has that step."""
        while self._advance():
            pass
        if not self._folder or not (self._uploaded or last_step):
            return last_step is None
        run, remote = self._folder.now(), RemoteRun(self.place)
        self._mirror.send_run_files(remote, run)
        return last_step is None or self._mirror.holds(remote, run, last_step)

    def close(self) -> None:
        self._closed.set()
        self._lease.release()  # An upload that is under way then fails at its next file.
