"""What runs are compared by: their validation curves, their arrival at a loss, and how they ended."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from primus_hybrid.run.metrics import MetricsFile, Record

RECENT_STEPS = 20
Point = dict[str, Any]
"""One validation: its `step`, `tokens`, `seconds` and `val_loss`."""


def _finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def curve(records: Sequence[Record]) -> list[Point]:
    """Each validation, with the training time before it. Step 1 compiles, so it counts as a median step."""
    times = [record.get("seconds") or 0.0 for record in records]
    if len(times) > 1:
        times[0] = statistics.median(times[1:])
    return [
        {"step": record["step"], "tokens": record.get("tokens"), "seconds": seconds, "val_loss": record["val_loss"]}
        for record, seconds in zip(records, itertools.accumulate(times), strict=True)
        if _finite(record.get("val_loss")) is not None
    ]


def arrival(points: Sequence[Point], loss: float) -> Point | None:
    """The first validation at or below the loss."""
    return next((point for point in points if point["val_loss"] <= loss), None)


@dataclass(frozen=True)
class Ending:
    """Where a run stands after the last step that it has logged."""

    step: int
    last_step: int
    first_loss: float | None
    loss: float | None
    """The mean over the applied ones of the last `RECENT_STEPS` steps."""
    val_loss: float | None

    @classmethod
    def read(cls, metrics: MetricsFile, last_step: int) -> "Ending":
        last = metrics.last() or {}
        step = last.get("step", 0)
        applied = (record for record in metrics.read(after=step - RECENT_STEPS) if not record.get("skipped"))
        losses = [record["loss"] for record in applied if _finite(record.get("loss")) is not None]
        first = next(metrics.read(), {})
        mean = statistics.mean(losses) if losses else None
        return cls(step, last_step, _finite(first.get("loss")), mean, _finite(last.get("val_loss")))

    @property
    def state(self) -> str:
        if not self.step:
            return "not begun"
        return "done" if self.step >= self.last_step else "stopped"

    def flaw(self, by_validation: bool) -> str | None:
        """Why its last loss says nothing about its settings."""
        if not self.step:
            return "it has not begun"
        if self.step < self.last_step:
            return f"it is unfinished, at step {self.step:,} of {self.last_step:,}"
        loss = self.val_loss if by_validation else self.loss
        if loss is None:
            return f"it has no finite {'validation ' if by_validation else ''}loss at its last step"
        return None
