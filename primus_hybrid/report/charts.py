"""The charts, as SVG. No text of the user's enters them unescaped: the page holds their legend."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from primus_hybrid.report.runs import Run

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


def _mark(axes: Axes, run: Run, index: int) -> None:
    colour, edge = line_style(index)[0], axes.get_xaxis_transform()
    for kind, dashes in MARKS.items():
        if places := [run.tokens_at(event.step) for event in run.events if event.kind == kind]:
            axes.vlines(places, 0, 1, colour, dashes, transform=edge, linewidth=0.8, alpha=0.6, gid=f"mark-{kind}")
    if skips := [event.step for event in run.events if event.kind == "skip"]:
        places = np.interp(skips[:: len(skips) // MAX_POINTS + 1], run.steps, run.tokens).tolist()
        axes.plot(places, [0.02] * len(places), "x", color=colour, transform=edge, markersize=5, gid="mark-skip")


def as_svg(name: str, fill: Callable[[Figure], None]) -> str:
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": name}):  # type: ignore[dict-item]
        fill(figure := Figure(figsize=(5.4, 3.1), layout="constrained"))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def draw(chart: Chart, runs: Sequence[Run]) -> str | None:
    """The chart with every run that logged its metric, or None if none did."""
    series = {index: points for index, run in enumerate(runs) if len((points := run.series(chart.metric))[0])}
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


def draw_sources(run: Run) -> str | None:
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
