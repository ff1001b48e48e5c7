"""What launchers tell each other. Each message is a whole state, which travels as JSON."""

import dataclasses
import enum
import uuid
from dataclasses import dataclass, field, replace

from primus_hybrid.launch.hangs import RankState
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.launch.rendezvous import Note


def _outcome(note: Note | None) -> Outcome | None:
    return replace(Outcome(**note), kind=Kind(note["kind"])) if note else None


@dataclass(frozen=True)
class Report:
    """What each launcher says of itself."""

    host: str
    shape: list[int]
    """The nodes that it expects, and its own ranks."""
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    """New each time that it is ready for an attempt, so that no order for an earlier one is taken for its own."""
    is_waiting: bool = True
    is_signalled: bool = False
    is_overdue: bool = False
    outcome: Outcome | None = None
    ranks: list[RankState] = field(default_factory=list)
    has_ended: bool = False
    """Its ranks are gone."""
    has_left: bool = False
    silence: float = 0.0
    """The seconds since this was last heard."""

    @classmethod
    def read(cls, note: Note, silence: float) -> "Report":
        ranks = [RankState(**state) for state in note["ranks"]]
        return replace(cls(**note), outcome=_outcome(note["outcome"]), ranks=ranks, silence=silence)


class Phase(enum.StrEnum):
    RUN = enum.auto()
    PROBE = enum.auto()
    """Ask the ranks where they are, and then end them."""
    END = enum.auto()
    RESTART = enum.auto()
    LEAVE = enum.auto()


@dataclass(frozen=True)
class Order:
    """What the first node says to the launchers that hold these tickets."""

    tickets: list[str] = field(default_factory=list)
    attempt: int = -1
    phase: Phase = Phase.RESTART
    outcome: Outcome | None = None
    """With `LEAVE`, how the job has ended."""

    @classmethod
    def read(cls, note: Note) -> "Order":
        return replace(cls(**note), phase=Phase(note["phase"]), outcome=_outcome(note["outcome"]))


def as_note(message: Report | Order) -> Note:
    return dataclasses.asdict(message)
