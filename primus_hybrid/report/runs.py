"""A run folder's settings, metrics and events, in the form that the charts need."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.changes import changes_between, described
from primus_hybrid.config.schedules import described_weights
from primus_hybrid.config.schema import decides_losses
from primus_hybrid.errors import UserError
from primus_hybrid.report.goodput import TimeAccount, goodput
from primus_hybrid.run import RunFolder
from primus_hybrid.training.guard import CAUSES, skip_reason

MOST_PEAKS = 5
NEIGHBOURS = 10


@dataclass(frozen=True)
class Event:
    step: int
    kind: str
    """`branch`, `change` or `skip`, which the charts mark, or `setup` for a change that leaves the losses alone."""
    text: str


def _scheduled_events(config: Config, steps: range) -> list[Event]:
    """The changes that the config's schedules make after these steps."""
    timeline = config.timeline
    changes = [(step, f"the blend is {described_weights(weights)}") for step, weights in config.blend_changes]
    if config.training.step_batch_size_schedule:
        changes += [(step, f"the global batch is {timeline.batch_of(step + 1)}") for step, _ in timeline.earlier]
    return [Event(step, "change", f"After this step: {text}.") for step, text in changes if step and step in steps]


def _config_events(folder: RunFolder, config: Config) -> list[Event]:
    steps, events = folder.config_changes(), []
    configs = [*(read_run_config(folder, step) for step in steps), config]
    last_step = (folder.metrics_file.last() or {}).get("step", 0)
    for held, (first, end) in zip(configs, pairwise([0, *steps, last_step]), strict=True):
        events += _scheduled_events(held, range(first, end))
    for step, (before, after) in zip(steps, pairwise(configs), strict=True):
        changes = changes_between(before, after)
        if changes.pop("checkpoint.branch", None):
            events.append(Event(step, "branch", f"Branched from {after.checkpoint.branch}."))
        if changes:
            kind = "change" if any(map(decides_losses, changes)) else "setup"
            events.append(Event(step, kind, f"After this step: {described(changes)}."))
    return events


def _open(name: str | Path) -> RunFolder:
    folder, step = RunFolder.parse(name)
    if step is not None:
        raise UserError(f"A report is of a whole run, and not of one step. Give {folder}.")
    if (folder.metrics_file.last() or {}).get("simulated"):
        raise UserError(f"{folder} holds a simulated run, whose losses and speeds mean nothing. Leave it out.")
    return folder


def summary(names: Sequence[str]) -> dict[str, Any]:
    """What `report --json` prints."""
    accounts, runs = [], []
    for folder in map(_open, names):
        read_run_config(folder)
        accounts.append(TimeAccount.read(folder))
        runs.append({"run": str(folder), "step": (folder.metrics_file.last() or {}).get("step", 0)})
        runs[-1] |= accounts[-1].summary()
    return {"goodput": goodput(accounts), "runs": runs}


@dataclass(frozen=True)
class RunData:
    folder: RunFolder
    config: Config
    steps: np.ndarray
    tokens: np.ndarray
    columns: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each metric, the rows that logged it and their values."""
    events: list[Event]
    time: TimeAccount

    @classmethod
    def read(cls, name: str | Path) -> "RunData":
        folder = _open(name)
        config, last = read_run_config(folder), None
        events = _config_events(folder, config)
        steps, tokens = array("d"), array("d")
        rows, values = defaultdict[str, array](lambda: array("I")), defaultdict[str, array](lambda: array("d"))
        for row, last in enumerate(folder.metrics_file.read()):
            step = last.pop("step")
            steps.append(step)
            tokens.append(last.pop("tokens", None) or config.tokens_after(step))
            if reason := skip_reason(last):
                events.append(Event(step, "skip", f"Skipped: {CAUSES.get(reason, reason)}."))
            for name, value in last.items():
                if type(value) in (float, int):
                    rows[name].append(row)
                    values[name].append(value)
        if last is None:
            raise UserError(f"{folder} has logged no step yet. Try again after its first one.")
        columns = {name: (np.asarray(rows[name]), np.asarray(values[name])) for name in rows}
        events.sort(key=lambda event: event.step)
        return cls(folder, config, np.asarray(steps), np.asarray(tokens), columns, events, TimeAccount.read(folder))

    def series(self, metric: str, by_step: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Tokens or steps, and values, of the steps that logged a finite number for this metric."""
        rows, values = self.columns.get(metric, (np.zeros(0, int), np.zeros(0)))
        finite = np.isfinite(values)
        return (self.steps if by_step else self.tokens)[rows[finite]], values[finite]

    def tokens_at(self, step: int) -> float:
        return float(np.interp(step, self.steps, self.tokens))

    def peaks(self) -> list[tuple[int, float, float]]:
        """The steps whose loss rises furthest above the median of those just before: step, loss and that median."""
        steps, losses = self.series("loss", by_step=True)
        if len(losses) <= NEIGHBOURS:
            return []
        levels = np.median(np.lib.stride_tricks.sliding_window_view(losses[:-1], NEIGHBOURS), axis=1)
        rises = losses[NEIGHBOURS:] - levels
        usual = 6 * 1.4826 * np.median(np.abs(np.diff(losses))) / 2**0.5
        found = [at for at in np.argsort(-rises)[:MOST_PEAKS] if rises[at] > usual]
        return [(int(steps[at + NEIGHBOURS]), losses[at + NEIGHBOURS], levels[at]) for at in sorted(found)]
