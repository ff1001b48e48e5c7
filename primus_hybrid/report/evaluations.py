"""Recall and the scores of lm-eval's tasks, from the steps that were evaluated."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from primus_hybrid.report.charts import Chart, as_svg, draw, plot_line
from primus_hybrid.report.runs import Run
from primus_hybrid.run.metrics import RECALL, TASK

MOST_TASK_CHARTS = 12
"""A group may have hundreds of tasks. The table has them all."""


def _names(runs: Sequence[Run], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.columns if name.startswith(prefix)))


def _last_recall(run: Run, task: str) -> np.ndarray:
    """[2, distances]: the distances and their accuracies at the last step that has any."""
    found = [(name.rpartition("/")[2], *run.series(name, by_step=True)) for name in _names([run], f"{RECALL}{task}/")]
    ends = [(int(at), steps[-1], values[-1]) for at, steps, values in found if at.isdecimal() and len(steps)]
    last = max((step for _, step, _ in ends), default=0)
    return np.array(sorted((distance, value) for distance, step, value in ends if step == last)).reshape(-1, 2).T


def _draw_recall(task: str, runs: Sequence[Run]) -> str:
    def fill(figure: Figure) -> None:
        axes = figure.subplots()
        for index, run in enumerate(runs):
            distances, accuracies = _last_recall(run, task)
            plot_line(axes, distances, accuracies, index)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="distance in tokens", ylabel="accuracy", ylim=(0, 1.04))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axes.grid(color="#e6e6e6", linewidth=0.6)

    return as_svg(RECALL + task, fill)


def draw_evaluations(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """Titles and charts: recall by distance, and in time at the longest distance that the most runs share."""
    charts, in_time = [], []
    for task in dict.fromkeys(name.split("/")[1] for name in _names(runs, RECALL)):
        if distances := [int(distance) for run in runs for distance in _last_recall(run, task)[0]]:
            charts.append((f"Recall by distance, as last measured: {task}", _draw_recall(task, runs)))
            far = max(distances, key=lambda distance: (distances.count(distance), distance))
            in_time.append(Chart(f"{RECALL}{task}/{far}", f"Recall at {far:,} tokens: {task}", "", from_zero=True))
    # Shorter names first, since a group's tasks are usually named after it.
    names = sorted(_names(runs, TASK), key=lambda name: len(name.rpartition("/")[0]))[:MOST_TASK_CHARTS]
    in_time += [Chart(name, f"Task {name.removeprefix(TASK)}", "") for name in names]
    return charts + [(chart.title, svg) for chart in in_time if (svg := draw(chart, runs))]


def last_scores(runs: Sequence[Run]) -> dict[str, list[str]]:
    """For each metric, every run's last value and its step."""

    def last(run: Run, name: str) -> str:
        steps, values = run.series(name, by_step=True)
        return f"{values[-1]:.4g} (step {steps[-1]:,.0f})" if len(steps) else ""

    return {name: [last(run, name) for run in runs] for name in _names(runs, RECALL) + _names(runs, TASK)}
