"""How a setting is declared: its default, its sentence in the reference, and the values it admits."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Any


def key(
    default: Any,
    doc: str,
    *,
    choices: tuple[str, ...] = (),
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> Any:
    metadata = {"doc": doc, "choices": choices, "least": least, "above": above, "below": below}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def nearest(name: str, known: Iterable[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    return by_lower_case[difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=0)[0]]
