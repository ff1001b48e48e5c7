"""Orders that are computed for one position at a time, so that no table grows with the data or the run."""

import hashlib
from collections.abc import Sequence

FEISTEL_ROUNDS = 6


def hash_integers(*parts: int | str) -> int:
    """A 64-bit hash that is the same on every machine and in every release."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def permute(position: int, size: int, key: int) -> int:
    """Where a shuffle of `range(size)` chosen by `key` sends `position`.

    A Feistel network permutes the next power of four; applying it until the value is below `size` permutes the range.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_number in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (hash_integers(key, round_number, right) & mask)
        position = left << half_bits | right
        if position < size:
            return position


def interleave(position: int, cumulative_weights: Sequence[int]) -> tuple[int, int]:
    """The source that fills `position` of a blend, and how many of its samples come before.

    The sources are halved again and again. Of the first n positions, the first half takes floor(n x its share), so
    every stretch of the blend holds each source in proportion, to within a few samples.
    `cumulative_weights` starts at 0 and has one more entry than there are sources.
    """
    low, high = 0, len(cumulative_weights) - 1
    while high - low > 1:
        middle = (low + high) // 2
        part, whole = (cumulative_weights[end] - cumulative_weights[low] for end in (middle, high))
        before = position * part // whole
        if (position + 1) * part // whole > before:
            high, position = middle, before
        else:
            low, position = middle, position - before
    return low, position


def taken(positions: int, cumulative_weights: Sequence[int], low: int = 0, high: int | None = None) -> list[int]:
    """How many of a blend's first `positions` each source fills."""
    high = len(cumulative_weights) - 1 if high is None else high
    if high - low == 1:
        return [positions]
    middle = (low + high) // 2
    part, whole = (cumulative_weights[end] - cumulative_weights[low] for end in (middle, high))
    first = positions * part // whole
    return taken(first, cumulative_weights, low, middle) + taken(positions - first, cumulative_weights, middle, high)
