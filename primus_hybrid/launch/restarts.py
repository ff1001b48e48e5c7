"""Whether a job starts its ranks again after a failure."""

import os
from dataclasses import replace

from primus_hybrid.errors import JOB_ID, RunError
from primus_hybrid.launch.outcome import TRANSIENT, Kind, Outcome
from primus_hybrid.launch.owner import RunOwner
from primus_hybrid.run.attempts import fruitless_attempts

MOST_FRUITLESS = 3


def _with(outcome: Outcome, sentence: str, kind: Kind | None = None) -> Outcome:
    """The sentence comes first where a traceback or a stack follows, whose last line says the most."""
    has_lines = "\n" in outcome.message
    message = f"{sentence}\n{outcome.message}" if has_lines else f"{outcome.message} {sentence}"
    return replace(outcome, kind=kind or outcome.kind, message=message)


class RestartPolicy:
    def __init__(self, owner: RunOwner) -> None:
        self.owner, self.restarts = owner, 0
        self._limit = owner.config.parallel.max_restarts
        self._blamed: set[str] = set()

    def _reason_to_give_up(self) -> str | None:
        """It counts across a job's turns, and so also the attempts whose launcher was killed."""
        run = self.owner.run
        fruitless = fruitless_attempts(run, self.owner.job_id)
        if len(fruitless) < MOST_FRUITLESS:
            return None
        number, last = fruitless[0]
        replace(last, was_last=True).write(run.attempt_file(number))
        return (
            f"The job gives up, because {len(fruitless)} attempts in a row saved no new step. "
            "Once the cause is mended, the same command resumes from the last checkpoint."
        )

    def check_retry_budget(self) -> None:
        """Before an attempt."""
        reason = self._reason_to_give_up()
        if reason:
            raise RunError(f"The launcher was killed, as it is when the node runs out of memory. {reason}")

    def _needs_other_nodes(self, outcome: Outcome) -> bool:
        """A first failure is tried again in place, because a new turn may wait for hours in the queue."""
        if not (outcome.host and {JOB_ID, "SLURM_JOB_ID"} <= os.environ.keys()):
            return False
        is_repeated = outcome.host in self._blamed
        self._blamed.add(outcome.host)
        return is_repeated or outcome.kind == Kind.BAD_NODE

    def final_outcome(self, outcome: Outcome, has_trained: bool, is_signalled: bool) -> Outcome | None:
        """How the job ends after this attempt, or None if there is to be another."""
        owner, settings = self.owner, self.owner.config.checkpoint
        if outcome.is_failure and not owner.has_folder():
            if not settings.remote_run_dir:
                lost = f"There is no restart, because {owner.run} was deleted, emptied or renamed."
                return _with(outcome, lost, Kind.FATAL) if outcome.kind in TRANSIENT else outcome
            outcome = replace(outcome, kind=Kind.FAILURE, host="")  # The ranks may have taken it for a full disk.
        if outcome.kind not in TRANSIENT:
            return outcome
        if outcome.kind == Kind.OUT_OF_MEMORY and not has_trained:
            return replace(outcome, kind=Kind.FATAL)
        if outcome.kind == Kind.OUTAGE and not has_trained and JOB_ID not in os.environ:
            return outcome  # A person who has just typed a wrong endpoint should hear of it at once.
        reason = self._reason_to_give_up()
        if reason:
            return _with(outcome, reason, Kind.FATAL)
        if is_signalled:
            return _with(outcome, "The same command resumes from the last checkpoint.")
        if self.restarts == self._limit or (self._limit is None and not settings.save_checkpoints):
            limit = "save_checkpoints=false" if self._limit is None else f"max_restarts={self._limit}"
            return _with(
                outcome, f"{limit} ends the job. The same command resumes from the last checkpoint.", Kind.FATAL
            )
        if self._needs_other_nodes(outcome):
            return _with(outcome, f"The job leaves its nodes, so that its next turn can avoid {outcome.host}.")
        self.restarts += 1
        return None
