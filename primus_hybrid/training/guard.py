"""Which steps are not applied, and when so many are that the run has to end.

Everything follows from the logged records of the steps before, so a resumed run decides as an unbroken one does.
"""

import math
import shlex
import statistics
from collections import deque
from collections.abc import Iterable

from primus_hybrid.config import Config
from primus_hybrid.config.schema import TrainingConfig
from primus_hybrid.run import Record, RunFolder

ASKED, SPIKE, NOT_FINITE, NO_TOKENS = "asked", "spike", "not finite", "no tokens"
"""The values of `skip_reason`."""
CAUSES = {
    ASKED: "iterations_to_skip names it",
    SPIKE: "the loss or the gradient norm was far above its recent level",
    NOT_FINITE: "the loss or a gradient was not finite",
    NO_TOKENS: "every token was masked",
}
SKIP_WINDOW = 100
"""Steps over which skipped ones count toward `max_skipped_steps`."""
FEWEST_STEPS = 10
"""A level needs this many applied steps."""
LEAST_SPREAD = {"loss": 0.01, "grad_norm": 0.05}
"""Of the logarithm. In a very even stretch, a harmless step would otherwise count as a spike."""
DEVIATIONS_TO_SIGMA = 1.4826


def steps_remembered(settings: TrainingConfig) -> int:
    return max(SKIP_WINDOW, 2 * settings.spike_window, settings.max_spikes_in_a_row + 1)


def skip_reason(record: Record) -> str | None:
    """Format 1 gave none, and skipped only what was not finite."""
    return record.get("skip_reason", NOT_FINITE) if record.get("skipped") else None


def _log(value: float) -> float:
    return math.log(max(value, 1e-12))


class Guard:
    def __init__(self, settings: TrainingConfig, recent: Iterable[Record]) -> None:
        self.settings = settings
        self.recent = deque(recent, steps_remembered(settings))

    def _within(self, steps: int) -> list[Record]:
        return [record for record in self.recent if record["step"] > self.recent[-1]["step"] - steps]

    def reason_to_skip(self, loss: float, grad_norm: float) -> str | None:
        """The level and the spread are medians, so that an earlier spike does not hide the next."""
        sigmas = self.settings.spike_sigma
        if not sigmas:
            return None
        applied = [record for record in self.recent if not record.get("skipped")][-self.settings.spike_window :]
        for name, value in (("loss", loss), ("grad_norm", grad_norm)):
            logs = [_log(record[name]) for record in applied if record.get(name) is not None]
            if len(logs) >= FEWEST_STEPS:
                level = statistics.median(logs)
                spread = DEVIATIONS_TO_SIGMA * statistics.median(abs(log - level) for log in logs)
                if _log(value) > level + sigmas * max(spread, LEAST_SPREAD[name]):
                    return SPIKE
        return None

    def fatal_steps(self, record: Record) -> list[Record]:
        """Takes a step's record. If the run must end with it, gives the skipped steps that are the cause."""
        self.recent.append(record)
        reason = skip_reason(record)
        if reason in (None, ASKED):
            return []
        if reason == SPIKE:
            applied = max((earlier["step"] for earlier in self.recent if not earlier.get("skipped")), default=0)
            spikes = [later for later in self.recent if later["step"] > applied and skip_reason(later) == SPIKE]
            return spikes if len(spikes) > self.settings.max_spikes_in_a_row else []
        faults = [earlier for earlier in self._within(SKIP_WINDOW) if skip_reason(earlier) in (NOT_FINITE, NO_TOKENS)]
        last = self.settings.train_iters or 0
        ends_badly = [fault["step"] for fault in faults[-2:]] == [last - 1, last]
        return faults if ends_badly or len(faults) > self.settings.max_skipped_steps else []


def recovery_message(config: Config, run: RunFolder, faults: list[Record], local_ranks: int) -> str:
    """Says why the run ends, with the command that goes back to before these steps and leaves them out."""
    steps = [fault["step"] for fault in faults]
    causes = " or ".join(dict.fromkeys(CAUSES[skip_reason(fault) or ""] for fault in faults))
    before = max((step for step in run.saved_steps() if step < steps[0]), default=0)
    new = run.path.parent / f"{run.path.resolve().name}-from-{before}" if run.path.name else run.path / f"from-{before}"
    while new.exists():
        new = new.with_name(f"{new.name}-again")
    skipped = ",".join(map(str, sorted({*config.training.iterations_to_skip, *steps})))
    words = ["primus-cli", "train", "--config", str(run.config_file)]
    if before:
        words.append(f"branch={run}@{before}")
    words += [f"run_dir={new}", f"iterations_to_skip=[{skipped}]"]
    if local_ranks > 1:
        words.append(f"--nproc={local_ranks}")
    return (
        f"On steps {', '.join(map(str, steps))}, {causes}. None of them reached the weights. "
        f"`{shlex.join(['primus-cli', 'batch', f'{run}@{steps[0]}'])}` shows the first one's data. "
        f"This goes back and skips them; add a lower lr if the data is not the cause:\n{shlex.join(words)}"
    )
