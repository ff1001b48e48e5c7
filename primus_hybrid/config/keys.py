"""How a setting is declared: its default, what a change of it means, its sentence, and the values it admits."""

import dataclasses
import difflib
from collections.abc import Iterable
from enum import StrEnum
from typing import Any


class OnChange(StrEnum):
    """What it means to go on from a checkpoint with another value. All but `LAUNCH` are inherited."""

    FIXED = "fixed"
    """It is refused, because it would be another model, other samples or another optimizer state."""
    BRANCH = "branch"
    """A branch may have it, and a resume may not."""
    RESUME = "resume"
    """It is allowed, and named."""
    LAUNCH = "launch"
    """It is free, because the losses do not depend on it."""


FIXED, BRANCH, RESUME, LAUNCH = OnChange


def key(
    default: Any,
    on_change: OnChange,
    doc: str,
    *,
    choices: tuple[str, ...] = (),
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    is_path: bool = False,
    decides_losses: bool = True,
    is_reported: bool = True,
    may_be_auto: bool = False,
) -> Any:
    """Declares a setting.

    `is_path`: it names files, which may move, so their content is compared and not their name.
    `decides_losses`: false for a setting that is inherited, but whose value alone does not change a step's loss.
    `is_reported`: false for a setting whose change is not worth naming.
    `may_be_auto`: it may be given as `auto`, and a resolved config holds the number that stands for that.
    """
    metadata = {
        "on_change": on_change,
        "doc": doc,
        "choices": choices,
        "least": least,
        "above": above,
        "below": below,
        "is_path": is_path,
        "decides_losses": decides_losses and on_change != LAUNCH,
        "is_reported": is_reported,
        "may_be_auto": may_be_auto,
    }
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def nearest(name: str, known: Iterable[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    return by_lower_case[difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=0)[0]]


def close_match(name: str, known: Iterable[str]) -> str | None:
    """The nearest name, if it is near enough to be what a slip of the hand meant."""
    guess = nearest(name, known)
    similarity = difflib.SequenceMatcher(None, name.lower()[:200], guess.lower()).ratio()
    return guess if similarity >= 0.6 or name.lower() in guess else None


class Section:
    """The settings of one section. It notes which ones a program sets, and can be frozen."""

    __slots__ = ("_assigned", "_frozen")

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_frozen", False):
            raise dataclasses.FrozenInstanceError(f"{name} cannot change, because the run has started.")
        if name in vars(self):
            object.__setattr__(self, "_assigned", self.assigned() | {name})
        object.__setattr__(self, name, value)

    def assigned(self) -> frozenset[str]:
        return getattr(self, "_assigned", frozenset())

    def lock(self) -> None:
        object.__setattr__(self, "_frozen", True)

    def __getstate__(self) -> tuple[dict[str, Any], frozenset[str]]:
        """A copy can be changed again."""
        return vars(self), self.assigned()

    def __setstate__(self, state: tuple[dict[str, Any], frozenset[str]]) -> None:
        vars(self).update(state[0])
        object.__setattr__(self, "_assigned", state[1])
