"""The text of `step_batch_size_schedule` and `blend_schedule`: changes, each at a count of tokens."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import pairwise

from primus_hybrid.errors import UserError

BATCH_SCHEDULE, BLEND_SCHEDULE = "training.step_batch_size_schedule", "data.blend_schedule"
MAGNITUDES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_NUMBER = r"(?:\d[\d_]{0,24}\.?\d{0,24}|\.\d{1,24})(?:[eE][+-]?\d{1,2})?"
_COUNT = rf"{_NUMBER}[KMBTkmbt]?"
Weights = Mapping[str, Fraction]
"""By the name of a source."""


def _count(text: str) -> Decimal:
    suffix = text[-1] if text[-1].isalpha() else ""
    return Decimal(text.removesuffix(suffix)) * MAGNITUDES[suffix.upper()]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split() or [""]


def _in_samples[Value](
    name: str, changes: list[tuple[Decimal, Value]], seq_length: int
) -> tuple[tuple[int, Value], ...]:
    """As in Megatron-Core, the tokens are rounded down to whole samples, and the order of the entries is free."""
    entries = sorted(((int(tokens) // seq_length, value) for tokens, value in changes), key=lambda entry: entry[0])
    for (first, _), (second, _) in pairwise(entries):
        if first == second:
            raise UserError(
                f"{name} has two entries at {first * seq_length:,} tokens, in whole samples of {seq_length}. "
                "Remove one."
            )
    return tuple(entries)


@cache
def batch_schedule(text: str, seq_length: int) -> tuple[tuple[int, int], ...]:
    """Each global batch, after the number of samples from which it holds."""
    changes = []
    for word in _words(text):
        entry = re.fullmatch(rf"({_COUNT}):({_COUNT})", word)
        if not entry or _count(entry[2]) < 1 or _count(entry[2]) != int(_count(entry[2])):
            raise UserError(
                f"step_batch_size_schedule has {word!r} where TOKENS:BATCH belongs, with a whole batch of at least 1. "
                'Write it as in "0:64 1B:128".'
            )
        changes.append((_count(entry[1]), int(_count(entry[2]))))
    entries = _in_samples("step_batch_size_schedule", changes, seq_length)
    if entries[0][0]:
        raise UserError('step_batch_size_schedule needs the first batch, at 0 tokens, as in "0:64 1B:128".')
    return entries


@cache
def blend_schedule(text: str, seq_length: int) -> tuple[tuple[int, Weights], ...]:
    """Each blend's weights, after the number of samples from which they hold."""
    changes: list[tuple[Decimal, dict[str, Fraction]]] = []
    for word in _words(text):
        part = re.fullmatch(rf"(?:({_COUNT}):)?([\w.+-]+)=({_NUMBER})", word)
        if not part or not (part[1] or changes):
            raise UserError(
                f"blend_schedule has {word!r} where TOKENS:NAME=WEIGHT,... belongs, with weights of 0 or more. "
                'Write it as in "8B:web=0.3,code=0.7".'
            )
        tokens, name, weight = part.groups()
        if tokens:
            changes.append((_count(tokens), {}))
        weights = changes[-1][1]
        if name in weights:
            raise UserError(f"blend_schedule names {name} twice in one entry. Begin each entry with TOKENS:.")
        weights[name] = Fraction(Decimal(weight))
    for tokens, weights in changes:
        if not any(weights.values()):
            raise UserError(f"blend_schedule has no data from {int(tokens):,} tokens on. Give a weight above 0.")
    return _in_samples("blend_schedule", changes, seq_length)


def described_weights(weights: Weights) -> str:
    total = sum(weights.values())
    return ", ".join(f"{name} {float(weight / total):.1%}" for name, weight in weights.items() if weight)
