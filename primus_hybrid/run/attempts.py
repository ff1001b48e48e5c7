"""`attempts/`: a small file for each time that a run's ranks were started, with its end and where its time went."""

import contextlib
import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.run.folder import RunFolder

FINISHED, STOPPED, TERMINATED, FAILED = "finished", "stopped", "terminated", "failed"
"""How an attempt ends. `STOPPED` is by the user's wish, and `TERMINATED` by SIGTERM or a kill after a signal."""


@dataclass
class Times:
    """What the leading rank has counted since it began to train, in seconds."""

    began: float
    """As `time.time()` gave it."""
    first_step: int
    """The step that it went on from."""
    last_step: int
    steps: float = 0.0
    warm_up: float = 0.0
    """How much longer the first step took than the second. Kernels are compiled and tuned in it."""
    saves: float = 0.0
    evaluation: float = 0.0
    data_wait: float = 0.0


@dataclass
class Attempt:
    job: str
    began: float
    last_seen: float
    saved_before: int | None
    """The newest saved step when it began."""
    times: Times | None = None
    """None until it trains."""
    ending: str = ""
    """Empty while it runs, and if its launcher was killed."""
    cause: str = ""
    host: str = ""
    was_last: bool = False
    """Whether the job gave up after it."""

    @property
    def has_trained(self) -> bool:
        return self.times is not None and self.times.last_step > self.times.first_step

    @property
    def has_failed(self) -> bool:
        return self.ending in ("", FAILED)

    def write(self, path: Path) -> None:
        """Not flushed, because it is written every few seconds. A power cut may cost this one record."""
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".partial")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")
        draft.replace(path)


def _numbers(run: RunFolder) -> list[int]:
    names = (re.fullmatch(r"attempt_(\d{6,})\.json", path.name) for path in run.attempt_file(0).parent.glob("*"))
    return sorted(int(name[1]) for name in names if name)


def next_number(run: RunFolder) -> int:
    return max(_numbers(run), default=0) + 1


def read_attempts(run: RunFolder) -> dict[int, Attempt]:
    """By their numbers, in order."""
    attempts = {}
    for number in _numbers(run):
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            values = json.loads(run.attempt_file(number).read_bytes())
            attempts[number] = Attempt(**values | {"times": values["times"] and Times(**values["times"])})
    return attempts


def fruitless_attempts(run: RunFolder, job: str) -> list[tuple[int, Attempt]]:
    """The job's latest attempts that failed and saved no new step, newest first. A pre-emption is no failure."""
    newest_step = max(run.saved_steps(), default=None)
    found = []
    for number, attempt in reversed(read_attempts(run).items()):
        if attempt.job != job or attempt.saved_before != newest_step or attempt.was_last:
            break
        if attempt.has_failed:
            found.append((number, attempt))
    return found
