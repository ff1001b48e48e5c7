"""What one process of a job does for the run beside training: it claims the folder, records attempts and uploads."""

import contextlib
import os
import threading
import time
import uuid
from dataclasses import replace

from primus_hybrid import log
from primus_hybrid.bucket import Location, Outage
from primus_hybrid.errors import JOB_ID, RunError
from primus_hybrid.hardware.topology import this_host
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.run import RunFolder, attempts
from primus_hybrid.run.attempts import Attempt, Times
from primus_hybrid.run.claim import REFRESH_SECONDS, Claim, FolderLost
from primus_hybrid.run.uploader import RETRY_SECONDS, Uploader
from primus_hybrid.training.job import Job


def _ending(outcome: Outcome) -> str:
    if outcome.is_failure:
        return attempts.FAILED
    if outcome.is_sigterm:
        return attempts.TERMINATED
    return attempts.STOPPED if outcome.message else attempts.FINISHED


class RunOwner(contextlib.AbstractContextManager["RunOwner"]):
    def __init__(self, job: Job) -> None:
        self.config, self.run = job.config, job.config.run
        self.job_id = os.environ.get(JOB_ID) or uuid.uuid4().hex
        self._patience = self.config.parallel.timeout_seconds
        self._began: float | None = job.launched_at
        self._claim: Claim | None = None
        self._has_lost_claim = False
        self._state_at_claim: tuple[bool, int | None] = False, None
        """Whether the folder had a checkpoint then, and when its last save was."""
        self._last_step: int | None = None
        """The step that the run has saved at its end, which the bucket must get."""
        self._attempt: Attempt | None = None
        self._number = 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._uploader: Uploader | None = None
        settings = self.config.checkpoint
        if settings.remote_run_dir:
            self._uploader = Uploader(Location.parse(settings.remote_run_dir), this_host(), settings.retention)
        threading.Thread(target=self._keep_fresh, daemon=True).start()

    def _keep_fresh(self) -> None:
        while not self._closed.wait(REFRESH_SECONDS):
            with self._lock, contextlib.suppress(OSError):
                if self._claim:
                    self._has_lost_claim = not self._claim.refresh()
                    self._write_attempt()

    def _write_attempt(self) -> None:
        if self._claim and self._attempt and not self._has_lost_claim:
            self._attempt.last_seen = time.time()
            self._attempt.write(RunFolder(self._claim.folder.lasting_path).attempt_file(self._number))

    def has_folder(self) -> bool:
        """Whether the folder that it claimed is still there under its name, and has not been emptied."""
        run = self.run
        if not (self._claim and (run.path / self._claim.name).exists()):
            return False
        had_checkpoints, last_save = self._state_at_claim
        if not had_checkpoints and last_save == self._time_of_last_save():
            return True
        return bool(run.saved_steps()) and run.config_file.exists() and run.metrics_file.path.exists()

    def _time_of_last_save(self) -> int | None:
        return self.run.last_save_file.stat().st_mtime_ns if self.run.last_save_file.exists() else None

    def _let_go(self) -> None:
        with self._lock:
            if self._claim:
                self._claim.__exit__()
            self._claim, self._has_lost_claim = None, False

    def _take_folder(self, may_wait: bool) -> None:
        if self._uploader:
            self._uploader.let_go()
        self._let_go()
        self._claim = Claim(self.run)
        deadline = time.monotonic() + self._patience
        while self._uploader:
            try:
                return self._uploader.follow(self._claim.folder)
            except Outage:
                if not may_wait or time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_SECONDS)
        if self.run.remote_id_file.exists():
            log.note(f"{self.run} has had a remote_run_dir. This launch gives none, so it uploads nothing.")
        return None

    def claim_folder(self) -> None:
        """Also where it was lost since the last call. It is then restored from the bucket."""
        if not self.has_folder():
            # A person who has just typed a wrong endpoint should hear of it at once.
            self._take_folder(may_wait=self._claim is not None or JOB_ID in os.environ)
            # An import has a checkpoint before it has metrics.
            has_trained = self.run.metrics_file.path.exists() and bool(self.run.saved_steps())
            self._state_at_claim = has_trained, self._time_of_last_save()

    def begin_attempt(self) -> str:
        """Follows `claim_folder`. Gives the name of the claim's file."""
        assert self._claim
        now = time.time()
        with self._lock:
            self._attempt = Attempt(self.job_id, self._began or now, now, max(self.run.saved_steps(), default=None))
            self._began, self._number = None, attempts.next_number(self.run)
            self._write_attempt()
        return self._claim.name

    def account(self, times: Times) -> None:
        if self._attempt:
            self._attempt.times = replace(times)

    def note_stop_signal(self) -> None:
        """At once, because a kill may follow before the save has ended. That is then no failure of the run's."""
        with self._lock, contextlib.suppress(OSError):
            if self._attempt and not self._attempt.ending:
                self._attempt.ending = attempts.TERMINATED
                self._write_attempt()

    def check(self) -> None:
        """Raises once the folder or the bucket is no longer this job's."""
        if self._has_lost_claim:
            raise FolderLost(f"The run folder {self.run} was deleted, or taken by another job, during the run.")
        if self._uploader and self._uploader.fatal:
            raise self._uploader.fatal

    @property
    def has_trained(self) -> bool:
        """Whether the attempt under way has made a step."""
        return self._attempt is not None and self._attempt.has_trained

    def end_attempt(self, outcome: Outcome) -> None:
        with self._lock, contextlib.suppress(OSError):  # The folder may be gone, or its disk full.
            attempt, self._attempt = self._attempt, None
            if attempt and self._claim:
                if outcome.kind == Kind.DONE:
                    self._last_step = attempt.times.last_step if attempt.times and attempt.has_trained else None
                self._record_end(attempt, outcome, RunFolder(self._claim.folder.lasting_path))

    def _record_end(self, attempt: Attempt, outcome: Outcome, run: RunFolder) -> None:
        """An attempt that was refused, or had nothing to do, leaves no record."""
        file = run.attempt_file(self._number)
        if attempt.times is None and outcome.kind in (Kind.MISTAKE, Kind.DONE):
            file.unlink()
            file.parent.rmdir()
            return
        is_preempted = attempt.ending == attempts.TERMINATED and outcome.is_failure
        if not is_preempted:
            attempt.ending, attempt.host = _ending(outcome), outcome.host
        attempt.cause, attempt.last_seen = outcome.message.partition("\n")[0], time.time()
        attempt.write(file)
        if attempt.host:
            run.note_bad_node(attempt.host, attempt.cause)

    def finish(self, outcome: Outcome) -> Outcome:
        """Waits for the upload. A run that has ended well has failed after all if its last checkpoint is not there."""
        if not self._uploader or (outcome.kind != Kind.DONE and not self.has_folder()):
            return outcome
        try:
            self._uploader.finish(self._patience, self._last_step)
        except FolderLost as error:
            return outcome if outcome.is_failure else Outcome(Kind.FAILURE, f"{error} The same command goes on.")
        except RunError as error:
            return outcome if outcome.is_failure else Outcome.of(error)
        return outcome

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        if self._uploader:
            self._uploader.close()
        self._let_go()
