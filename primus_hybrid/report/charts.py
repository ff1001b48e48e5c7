"""The charts, as SVG. No text of the user's enters them unescaped: the page holds their legend."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from primus_hybrid.config.kinds import KINDS
from primus_hybrid.report.runs import RunData
from primus_hybrid.run.metrics import RECALL, TASK

# Told apart with the common kinds of colour blindness too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7f7f7f")
DASHES = ("solid", "dashed", "dotted")
MAX_POINTS = 400
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Chart:
    metric: str
    title: str
    unit: str
    scale: float = 1
    from_zero: bool = False
    log: bool = False
    falls: bool = False
    """A loss: its first few values would flatten the rest, so the axis need not reach them."""


CHARTS = (
    Chart("loss", "Training loss", "nats per token", falls=True),
    Chart("val_loss", "Validation loss", "nats per token"),
    Chart("val_bits_per_byte", "Validation loss by size of text", "bits per byte"),
    Chart("lr", "Learning rate", "", from_zero=True),
    Chart("grad_norm", "Gradient norm", "before clipping", log=True),
    Chart("tokens_per_s", "Throughput", "tokens per second, all devices", from_zero=True),
    Chart("memory_bytes", "Peak memory", "GiB per device", scale=2**-30, from_zero=True),
    Chart("expert_load", "Expert load", "busiest expert over the mean"),
    Chart("mtp_loss", "Multi-token prediction loss", "nats per token", falls=True),
    Chart("aux_loss", "Auxiliary loss", ""),
    Chart("kl", "KL from the teacher", "nats per token", falls=True),
    Chart("ce_loss", "Ordinary loss under distillation", "nats per token", falls=True),
    Chart("z_loss", "Z-loss", "squared logarithm of the softmax's sum"),
    Chart("max_attention_logit", "Largest attention logit", "before QK-clip", from_zero=True),
)
MARKS: dict[str, Any] = {"branch": "solid", "change": "dashed"}
"""The vertical line of each kind of event."""


def line_style(index: int) -> tuple[str, str]:
    return COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)]


def short_number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def plot_line(axes: Axes, tokens: np.ndarray, values: np.ndarray, index: int) -> None:
    colour, dashes = line_style(index)
    if len(values) > MAX_POINTS:
        # The band keeps the spikes that a mean would hide.
        edges = np.linspace(0, len(values), MAX_POINTS + 1).astype(int)
        low, high = (extreme.reduceat(values, edges[:-1]) for extreme in (np.minimum, np.maximum))
        tokens, values = (np.add.reduceat(array, edges[:-1]) / np.diff(edges) for array in (tokens, values))
        axes.fill_between(tokens, low, high, color=colour, alpha=0.18, linewidth=0)
    marker = "o" if len(values) <= 30 else None
    axes.plot(tokens, values, color=colour, linestyle=dashes, linewidth=1.2, marker=marker, markersize=3)


def _mark(axes: Axes, run: RunData, index: int) -> None:
    colour, edge = line_style(index)[0], axes.get_xaxis_transform()
    for kind, dashes in MARKS.items():
        if places := [run.tokens_at(event.step) for event in run.events if event.kind == kind]:
            axes.vlines(places, 0, 1, colour, dashes, transform=edge, linewidth=0.8, alpha=0.6, gid=f"mark-{kind}")
    if skips := [event.step for event in run.events if event.kind == "skip"]:
        places = np.interp(skips[:: len(skips) // MAX_POINTS + 1], run.steps, run.tokens).tolist()
        axes.plot(places, [0.02] * len(places), "x", color=colour, transform=edge, markersize=5, gid="mark-skip")


def as_svg(name: str, fill: Callable[[Figure], None]) -> str:
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": name}):  # type: ignore[dict-item]
        figure = Figure(figsize=(5.4, 3.1), layout="constrained")
        fill(figure)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def draw(chart: Chart, runs: Sequence[RunData]) -> str | None:
    """The chart with every run that logged its metric, or None if none did."""
    logged = [run.series(chart.metric) for run in runs]
    series = {index: points for index, points in enumerate(logged) if len(points[0])}
    if not series:
        return None

    def fill(figure: Figure) -> None:
        axes = figure.subplots()
        for index, (tokens, values) in series.items():
            plot_line(axes, tokens, values * chart.scale, index)
            _mark(axes, runs[index], index)
        axes.set(xlabel="tokens", ylabel=chart.unit)
        axes.set_xlim(0, 1.02 * max(run.tokens[-1] for run in runs))
        axes.grid(color="#e6e6e6", linewidth=0.6)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
        _scale_values(axes, chart, [values for _, values in series.values()])

    return as_svg(chart.metric, fill)


def _scale_values(axes: Axes, chart: Chart, series: list[np.ndarray]) -> None:
    everything = np.concatenate(series)
    if chart.log and 0 < 100 * everything.min() < everything.max():
        axes.set_yscale("log")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    if chart.from_zero and everything.max() > 0:
        axes.set_ylim(0, 1.08 * everything.max() * chart.scale)
    if chart.falls:
        low, high = everything.min(), max(values[len(values) // 50 :].max() for values in series)
        if high > low:
            axes.set_ylim(low - 0.04 * (high - low), high + 0.04 * (high - low))


def draw_sources(run: RunData) -> str | None:
    """The validation loss of a run's first sources, where it has several."""
    names = [name for name in run.columns if name.startswith("val_loss/")][: len(COLOURS)]
    if len(names) < 2:
        return None

    def fill(figure: Figure) -> None:
        axes = figure.subplots()
        for index, name in enumerate(names):
            plot_line(axes, *run.series(name, by_step=True), index)
        axes.legend(axes.lines, [name.partition("/")[2].lstrip("_") for name in names], frameon=False)
        axes.set(xlabel="step", ylabel="nats per token")

    return as_svg("val_loss/sources", fill)


FIGURES = {
    "align_error": "Relative error against the teacher",
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "output_rms": "Output RMS",
    "decay": "Share of the state that a token keeps",
    "state_rms": "State RMS",
    "expert_load": "Busiest expert over the mean",
}
MOST_LABELS = 16


def _in_order(name: str) -> list[tuple[int, str]]:
    """From the embedding through the layers to the head."""
    first = {"embedding": -2, "layers": -1}
    return [(int(part), "") if part.isdecimal() else (first.get(part, 0), part) for part in name.split(".")]


def _label(name: str, run: RunData) -> str:
    trunk = run.config.model.hybrid_layer_pattern.replace("|", "")
    number = re.fullmatch(r"layers\.(\d+)", name)
    kind = KINDS.get(trunk[int(number[1]) :][:1]) if number else None
    return f"{number[1]} {kind.name}" if number and kind else name


def draw_layers(kind: str, run: RunData) -> str | None:
    """In a long run, each column shows the largest of neighbouring values, so that no spike is lost."""
    names = sorted((name.partition("/")[2] for name in run.columns if name.startswith(f"{kind}/")), key=_in_order)
    series = [run.series(f"{kind}/{name}", by_step=True) for name in names]
    if not any(len(steps) for steps, _ in series):
        return None
    steps = np.unique(np.concatenate([steps for steps, _ in series]))
    grid = np.full((len(names), len(steps)), np.nan)
    for row, (own_steps, values) in zip(grid, series, strict=True):
        row[np.searchsorted(steps, own_steps)] = values
    edges = np.linspace(0, len(steps), min(len(steps), MAX_POINTS) + 1).astype(int)
    grid, ends = np.fmax.reduceat(grid, edges[:-1], axis=1), steps[edges[1:] - 1]
    is_wide = 0 < 10 * np.nanmin(grid) < np.nanmax(grid)

    def fill(figure: Figure) -> None:
        axes, scale = figure.subplots(), LogNorm() if is_wide else Normalize()
        first = max(2 * ends[0] - ends[1], 0) if len(ends) > 1 else 0
        mesh = axes.pcolormesh([first, *ends], np.arange(len(names) + 1) - 0.5, grid, norm=scale, rasterized=True)
        bar = figure.colorbar(mesh, format=FuncFormatter(lambda value, _: short_number(value)))
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
        shown = range(0, len(names), -(-len(names) // MOST_LABELS))
        axes.set_yticks(shown, [_label(names[index], run) for index in shown])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="step")
        axes.invert_yaxis()

    return as_svg(f"{kind}/layers", fill)


MOST_TASK_CHARTS = 12
"""A group may have hundreds of tasks. The table has them all."""


def _names(runs: Sequence[RunData], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.columns if name.startswith(prefix)))


def _last_recall(run: RunData, task: str) -> np.ndarray:
    """[2, distances]: the distances and their accuracies at the last step that has any."""
    found = [(name.rpartition("/")[2], *run.series(name, by_step=True)) for name in _names([run], f"{RECALL}{task}/")]
    ends = [(int(at), steps[-1], values[-1]) for at, steps, values in found if at.isdecimal() and len(steps)]
    last = max((step for _, step, _ in ends), default=0)
    return np.array(sorted((distance, value) for distance, step, value in ends if step == last)).reshape(-1, 2).T


def _draw_recall(task: str, runs: Sequence[RunData]) -> str:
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


def draw_evaluations(runs: Sequence[RunData]) -> list[tuple[str, str]]:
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


def last_scores(runs: Sequence[RunData]) -> dict[str, list[str]]:
    """For each metric, every run's last value and its step."""

    def last(run: RunData, name: str) -> str:
        steps, values = run.series(name, by_step=True)
        return f"{values[-1]:.4g} (step {steps[-1]:,.0f})" if len(steps) else ""

    return {name: [last(run, name) for run in runs] for name in _names(runs, RECALL) + _names(runs, TASK)}
