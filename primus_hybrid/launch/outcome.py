"""How a rank, a node or a whole attempt has ended, in a form that travels between them."""

import enum
import re
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from primus_hybrid.bucket import Outage
from primus_hybrid.errors import RunError, Terminated, TransientError, UserError
from primus_hybrid.training.signals import Stopped


class Kind(enum.IntEnum):
    """Where the ranks differ, the lowest is the cause and the others follow from it."""

    MISTAKE = enum.auto()
    FATAL = enum.auto()
    """It needs a person, as a diverged run or a full disk does."""
    BAD_NODE = enum.auto()
    """A node is lost, or has corrupted weights."""
    FAILURE = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    OUTAGE = enum.auto()
    STOPPED_IN_START_UP = enum.auto()
    HANG = enum.auto()
    LOST_CONTACT = enum.auto()
    DONE = enum.auto()
    """Finished, or saved and stopped."""


TRANSIENT = (Kind.BAD_NODE, Kind.FAILURE, Kind.OUT_OF_MEMORY, Kind.OUTAGE, Kind.HANG, Kind.LOST_CONTACT)


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    message: str = ""
    """For a stop, its reason, such as the name of a signal."""
    host: str = ""
    """The one that is at fault, if that is known."""
    at: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: UserError | RunError) -> "Outcome":
        if isinstance(error, UserError):
            return cls(Kind.MISTAKE, str(error))
        if isinstance(error, Outage):
            return cls(Kind.OUTAGE, str(error))
        return cls(Kind.FAILURE if isinstance(error, TransientError) else Kind.FATAL, str(error))

    @property
    def is_failure(self) -> bool:
        return self.kind not in (Kind.DONE, Kind.STOPPED_IN_START_UP)

    @property
    def is_sigterm(self) -> bool:
        return not self.is_failure and self.message == signal.SIGTERM.name

    def conclude(self) -> None:
        """Returns, or raises what ends the command with the right status."""
        if self.kind == Kind.STOPPED_IN_START_UP:
            raise Stopped(self.message)
        if self.is_sigterm:
            raise Terminated
        if self.kind == Kind.MISTAKE:
            raise UserError(self.message)
        if self.is_failure:
            raise (TransientError if self.kind in TRANSIENT else RunError)(self.message)


def _symptom(outcome: Outcome) -> str:
    return re.sub(r"Rank \d+ on \S+", "", outcome.message.rpartition("\n")[2])


def first_cause(outcomes: Sequence[Outcome]) -> Outcome:
    """What shows on several hosts alike is no fault of theirs: it is the program's, or follows from another's."""
    hosts: dict[str, set[str]] = defaultdict(set)
    for outcome in outcomes:
        hosts[_symptom(outcome)].add(outcome.host)

    def is_widespread(outcome: Outcome) -> bool:
        return len(hosts[_symptom(outcome)]) > 1

    first = min(outcomes, key=lambda outcome: (outcome.kind, is_widespread(outcome), outcome.at))
    return replace(first, host="") if is_widespread(first) else first
