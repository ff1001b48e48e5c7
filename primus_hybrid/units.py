"""Figures and lists as people read them."""

from collections.abc import Sequence


def count(number: float) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:,.0f}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def rounded(value: float) -> str:
    """To three digits, which is more than an estimate deserves."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def device_hours(profile: str) -> str:
    return "rank-hours" if profile == "cpu" else "GPU-hours"


def aligned(table: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in table]


def some(names: Sequence[object], most: int = 8) -> str:
    listed = ", ".join(map(str, names[:most]))
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed
