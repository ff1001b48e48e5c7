"""Where a run's time went, from the records of its attempts."""

import math
from dataclasses import dataclass
from typing import Any

from primus_hybrid.run import RunFolder
from primus_hybrid.run.attempts import FAILED, FINISHED, STOPPED, Attempt, read_attempts

TITLES = {
    "training": "Training",
    "start_up": "Start-up",
    "repeated_steps": "Repeated steps",
    "saves": "Saves",
    "evaluation": "Evaluation",
    "data_wait": "Waiting for data",
    "ending": "Hangs and exits",
    "downtime": "Between attempts",
}
KILLED = "The launcher was killed."


def _seconds_of(attempt: Attempt, last_kept_step: float) -> dict[str, float]:
    """Lost steps count at the attempt's mean time for a step."""
    whole, times = attempt.last_seen - attempt.began, attempt.times
    if not times:
        return {"start_up": whole}
    steps = times.last_step - times.first_step
    lost = min(max(times.last_step - last_kept_step, 0), steps)
    repeated = times.steps * lost / steps if steps else 0.0
    parts = {
        "training": times.steps - repeated,
        "start_up": times.began - attempt.began + times.warm_up,
        "repeated_steps": repeated,
        "saves": times.saves,
        "evaluation": times.evaluation,
        "data_wait": times.data_wait,
    }
    return parts | {"ending": max(whole - sum(parts.values()), 0)}


def _downtime(before: Attempt, after: Attempt) -> float:
    """A pause that the user chose is not the run's time. A wait in the queue is."""
    is_chosen = before.ending in (FINISHED, STOPPED) and before.job != after.job
    return 0.0 if is_chosen else max(after.began - before.last_seen, 0)


@dataclass(frozen=True)
class TimeAccount:
    seconds: dict[str, float]
    """By the keys of `TITLES`."""
    attempts: list[Attempt]

    @classmethod
    def read(cls, run: RunFolder) -> "TimeAccount":
        attempts, seconds = list(read_attempts(run).values()), dict.fromkeys(TITLES, 0.0)
        trained = [attempt for attempt in attempts if attempt.times]
        has_failed = bool(trained) and (trained[-1].ending == FAILED or trained[-1] is not attempts[-1])
        last_kept_step = max(run.saved_steps(), default=0) if has_failed else math.inf
        for attempt in reversed(attempts):
            for name, part in _seconds_of(attempt, last_kept_step).items():
                seconds[name] += part
            if attempt.times:
                last_kept_step = min(last_kept_step, attempt.times.first_step)
        seconds["downtime"] = math.fsum(map(_downtime, attempts, attempts[1:]))
        return cls(seconds, attempts)

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def failures(self) -> list[Attempt]:
        """The last attempt may have no ending because it is still under way."""
        return [it for it in self.attempts if it.has_failed and (it.ending or it is not self.attempts[-1])]

    def summary(self) -> dict[str, Any]:
        failures = [
            {"step": it.times.last_step if it.times else None, "host": it.host or None, "cause": it.cause or KILLED}
            for it in self.failures
        ]
        counts = {"attempts": len(self.attempts), "failures": failures}
        return {"goodput": goodput([self]), "seconds": self.seconds} | counts


def goodput(accounts: list[TimeAccount]) -> float | None:
    """The share of the time that went into steps which were kept. None for runs of releases that recorded no times."""
    total = sum(account.total for account in accounts)
    return sum(account.seconds["training"] for account in accounts) / total if total else None
