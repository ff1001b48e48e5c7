"""Reads samples from a bucket in parallel, and before they are asked for."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from primus_hybrid.data.ranges import MOST_REQUESTS, patiently

SAMPLES_AHEAD = 128
_readers = ThreadPoolExecutor(MOST_REQUESTS, "bucket")


class ReadAhead[Row]:
    """A rank's batches are evenly spaced. Once the same distance has come twice, it is taken to come again."""

    def __init__(self, row: Callable[[int], Row]) -> None:
        self._row = row
        self._pending: dict[int, Future[Row]] = {}
        self._first = self._distance = 0

    def rows(self, first: int, count: int) -> list[Row]:
        """Waits out an outage."""
        distance = first - self._first
        is_regular = distance > 0 and distance == self._distance
        batches = 1 + math.ceil(SAMPLES_AHEAD / count) if is_regular else 1
        self._first, self._distance = first, distance
        expected = [first + batch * distance + offset for batch in range(batches) for offset in range(count)]
        return patiently(lambda: self._read(expected, count))

    def _read(self, expected: list[int], count: int) -> list[Row]:
        for index, future in list(self._pending.items()):
            if future.done() and future.exception():
                del self._pending[index]
        for index in self._pending.keys() - set(expected):
            self._pending.pop(index).cancel()
        for index in expected:
            if index not in self._pending:
                self._pending[index] = _readers.submit(self._row, index)
        return [self._pending[index].result() for index in expected[:count]]
