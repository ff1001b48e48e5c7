"""What a sweep's or a ladder's folder adds to a report of its runs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Study:
    title: str
    findings: list[str]
    """Sentences, for the terminal and the page."""
    table: list[list[str]]
    """The first row has the headings."""
    charts: list[tuple[str, str]]
    """Titles and SVG."""
    figures: dict[str, Any]
    """For `--json`."""


def left_out_lines(reasons: dict[str, str]) -> list[str]:
    return [f"{name} is left out, because {reason}." for name, reason in reasons.items()]
