"""The errors that the command line shows without a traceback, and its exit statuses."""

import os

JOB_ID = "PRIMUS_JOB_ID"
"""Set where a scheduler starts the command again after a failure. It is the same in each of a job's turns."""
FAILED, MISTAKE, FAILED_FOR_GOOD, TERMINATED = 1, 2, 3, 143


class UserError(Exception):
    """A mistake in a config, a command or an input file. The message names it and the remedy. Exit status 2."""


class RunError(Exception):
    """A run that cannot go on without a person, such as after a full disk or a diverged loss. Exit status 1."""


class TransientError(RunError):
    """A failure that another attempt may get past, such as a dead rank or a bucket that does not answer."""


class Terminated(SystemExit):
    """SIGTERM has stopped a run before its end. A program must not go on as if it had finished."""

    def __init__(self) -> None:
        super().__init__(TERMINATED)


def status_of(error: UserError | RunError) -> int:
    """Only a scheduler needs to tell the two kinds of failure apart."""
    if isinstance(error, UserError):
        return MISTAKE
    return FAILED_FOR_GOOD if os.environ.get(JOB_ID) and not isinstance(error, TransientError) else FAILED
