"""A sweep's results: the loss at each swept value, and the best of them."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.changes import shown
from primus_hybrid.config.layers import PRESET_KEYS
from primus_hybrid.config.schema import BARE_NAMES
from primus_hybrid.config.validation import other_measure
from primus_hybrid.report.charts import COLOURS, as_svg, line_style
from primus_hybrid.report.study import Study, left_out_lines
from primus_hybrid.run import RunFolder
from primus_hybrid.run.curves import RECENT_STEPS, Ending, arrival, curve

SEED = "seed"
LONGEST_LABEL = 24


@dataclass(frozen=True)
class Trial:
    """The finished runs that differ in nothing but their seed."""

    name: str
    values: dict[str, Any]
    losses: dict[str, float]
    """By the name of each run."""

    @property
    def loss(self) -> float:
        return statistics.mean(self.losses.values())


def sweep_folders(folder: Path) -> list[Path]:
    """Those below it that are named after values, as `-m` names them."""
    return (
        [] if RunFolder(folder).config_file.exists() else sorted(path for path in folder.glob("*=*") if path.is_dir())
    )


def _swept_values(configs: dict[str, Config]) -> dict[str, dict[str, Any]]:
    """For each run, the settings that its folder is named after and that differ between the runs."""
    names = BARE_NAMES | PRESET_KEYS
    label_pattern = re.compile(rf"(?:^|_)({'|'.join(names)})=")  # The first match is `min_lr`, and not its `lr`.
    named = sorted({label for run in configs for label in label_pattern.findall(run)})
    swept = [label for label in named if len({shown(config[names[label]]) for config in configs.values()}) > 1]
    return {run: {label: config[names[label]] for label in swept} for run, config in configs.items()}


def _words(values: dict[str, Any]) -> str:
    return " ".join(f"{label}={shown(value)}" for label, value in values.items())


def _trials(values: dict[str, dict[str, Any]], losses: dict[str, float]) -> list[Trial]:
    """The best first."""
    trials: dict[str, Trial] = {}
    for run, loss in losses.items():
        own = {label: value for label, value in values[run].items() if label != SEED} or values[run]
        name = _words(own) or run
        trials.setdefault(name, Trial(name, own, {})).losses[run] = loss
    return sorted(trials.values(), key=lambda trial: trial.loss)


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_LABEL else f"...{text[3 - LONGEST_LABEL :]}"


def _chart(label: str, trials: list[Trial]) -> str:
    """One line for each combination of the other swept values, through the means. Each seed has a dot."""
    by_text = {shown(trial.values[label]): trial.values[label] for trial in trials}
    is_numeric = _are_numbers(list(by_text.values()))
    places = by_text if is_numeric else {text: index for index, text in enumerate(sorted(by_text))}
    lines = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: places[shown(trial.values[label])]):
        lines[_words({other: value for other, value in trial.values.items() if other != label})].append(trial)

    def fill(figure: Figure) -> None:
        axes = figure.subplots()
        for index, (others, members) in enumerate(lines.items()):
            colour, dashes = line_style(index)
            xs = [places[shown(trial.values[label])] for trial in members]
            axes.plot(xs, [trial.loss for trial in members], color=colour, linestyle=dashes, label=_short(others))
            dots = [(x, loss) for x, trial in zip(xs, members, strict=True) for loss in trial.losses.values()]
            axes.plot(*zip(*dots, strict=True), "o", color=colour, markersize=3)
        if is_numeric and 0 < 4 * min(places.values()) <= max(places.values()):
            axes.set_xscale("log")
        axes.set_xticks(list(places.values()), [_short(text) for text in places], rotation=30, ha="right")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel=label, ylabel="nats per token")
        axes.grid(color="#e6e6e6", linewidth=0.6)
        if 1 < len(lines) <= len(COLOURS):
            axes.legend(frameon=False)

    return as_svg(f"sweep/{label}", fill)


def _edges(best: Trial, values: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for label, value in best.values.items():
        tried = [own[label] for own in values.values()]
        if label != SEED and _are_numbers(tried) and value in (min(tried), max(tried)):
            end = "smallest" if value == min(tried) else "largest"
            lines.append(f"That is the {end} {label} of the sweep, so a better one may lie beyond it.")
    return lines


def _why_no_best(configs: dict[str, Config], losses: dict[str, float]) -> str | None:
    if not losses:
        return "No run has finished with a finite loss."
    first, *others = losses
    for run in others:
        if name := other_measure(configs[first], configs[run]):
            return f"{run} has another {name} than {first}, so their losses cannot be compared."
    return None


def _tokens_to(loss: float, folder: Path, trial: Trial) -> float | None:
    """The mean over its seeds, if they all arrive."""
    points = [arrival(curve(list(RunFolder(folder / run).metrics_file.read())), loss) for run in trial.losses]
    tokens = [point["tokens"] for point in points if point and point["tokens"]]
    return statistics.mean(tokens) if len(tokens) == len(points) else None


def sweep_study(folder: Path) -> Study:
    runs = {path.name: RunFolder(path) for path in sweep_folders(folder)}
    configs = {name: read_run_config(run) for name, run in runs.items() if run.config_file.is_file()}
    last_steps = {name: config.training.train_iters or 0 for name, config in configs.items()}
    endings = {name: Ending.read(run.metrics_file, last_steps.get(name, 0)) for name, run in runs.items()}
    by_validation = any(ending.val_loss is not None for ending in endings.values())
    left_out = {name: flaw for name, ending in endings.items() if (flaw := ending.flaw(by_validation))}
    finals = {name: ending.val_loss if by_validation else ending.loss for name, ending in endings.items()}
    losses = {name: loss for name, loss in finals.items() if loss is not None and name not in left_out}
    values = _swept_values(configs)
    trials, reason = _trials(values, losses), _why_no_best(configs, losses)

    measure = "validation loss" if by_validation else f"training loss over the last {RECENT_STEPS} steps"
    if reason:
        findings = [f"No run is named as the best. {reason}"]
    else:
        best = trials[0]
        seeds = f", as the mean of {len(best.losses)} seeds" if len(best.losses) > 1 else ""
        findings = [f"The best is {best.name}, with a {measure} of {best.loss:.4f}{seeds}.", *_edges(best, values)]

    # Every finished run arrives at the highest final loss.
    common_loss = max(losses.values()) if by_validation and not reason else None
    table = [["Values", "Seeds", measure.capitalize(), f"Tokens to {common_loss:.4f}" if common_loss else ""]]
    ranking = []
    for trial in trials:
        tokens = _tokens_to(common_loss, folder, trial) if common_loss else None
        ranking.append({"values": trial.values, "loss": trial.loss, "runs": trial.losses, "tokens_to_loss": tokens})
        table.append([trial.name, str(len(trial.losses)), f"{trial.loss:.4f}", f"{tokens:,.0f}" if tokens else ""])
    figures = {
        "metric": "val_loss" if by_validation else "loss",
        "best": None if reason else ranking[0],
        "reason": reason,
        "ranking": ranking,
        "common_loss": common_loss,
        "left_out": left_out,
    }
    labels = trials[0].values if trials else {}
    charts = [(f"{measure.capitalize()} against {label}", _chart(label, trials)) for label in labels]
    return Study("Sweep", [*findings, *left_out_lines(left_out)], table, charts, figures)
