"""`metrics.jsonl`: one JSON object for each step, in order. Finding a step is quick in any length of file."""

import bisect
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from primus_hybrid.errors import UserError

Record = dict[str, Any]
COPY_BYTES = 1 << 20
RECALL, TASK = "recall/", "task/"
"""Begin the names `recall/TASK/DISTANCE` and `task/TASK/METRIC`."""


def json_safe(record: Record) -> Record:
    """JSON has no NaN or infinity. A callback may have added a tensor or an array of one number."""
    plain = {name: x.item() if hasattr(x, "item") else x for name, x in record.items()}
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in plain.items()}


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int | float) else None
    except (ValueError, KeyError, TypeError):
        return None


def _step_from(file: BinaryIO, offset: int) -> float:
    """The step of the first whole line that begins at `offset` or later. The file is left at its start."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    start = file.tell()
    step = next((record["step"] for line in file if (record := _parsed(line))), math.inf)
    file.seek(start)
    return step


@dataclass(frozen=True)
class MetricsFile:
    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def _end_of(self, step: float) -> int:
        """Where the lines up to this step end. What follows is later steps, and a line that a kill cut short."""
        if not self.size:
            return 0
        with self.path.open("rb") as file:
            offset = bisect.bisect_right(range(self.size), step, key=lambda offset: _step_from(file, offset))
            _step_from(file, offset)
            return file.tell()

    def read(self, after: int | None = None, until: int | None = None) -> Iterator[Record]:
        """The records of the steps above `after` and up to `until`. The run may still be writing."""
        if not self.size:
            return
        with self.path.open("rb") as file:
            file.seek(0 if after is None else self._end_of(after))
            for number, line in enumerate(file, start=1):
                if record := _parsed(line):
                    if until is not None and record["step"] > until:
                        return
                    yield record
                elif after is None and line.endswith(b"\n") and not line.isspace():
                    raise UserError(
                        f"{self.path}, line {number}: not a JSON object with a `step`. Mend or remove that line."
                    )

    def last(self) -> Record | None:
        end = self._end_of(2**63)
        if not end:
            return None
        with self.path.open("rb") as file:
            file.seek(max(end - COPY_BYTES, 0))
            return _parsed(file.read(min(end, COPY_BYTES)).splitlines()[-1])

    def cut_after(self, step: int) -> None:
        end = self._end_of(step)
        with self.path.open("a+b") as file:
            file.truncate(end)
            # An editor may have dropped the last line's end.
            if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                file.write(b"\n")

    def copy_from(self, other: "MetricsFile", until: int) -> None:
        with self.path.open("wb") as target:
            if end := other._end_of(until):
                with other.path.open("rb") as source:
                    for start in range(0, end, COPY_BYTES):
                        target.write(source.read(min(COPY_BYTES, end - start)))
