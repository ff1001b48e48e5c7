"""The figures of each layer over a run, as maps with one row for each layer."""

import re

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from primus_hybrid.config.kinds import KINDS
from primus_hybrid.report.charts import MAX_POINTS, as_svg, short_number
from primus_hybrid.report.runs import Run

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


def _label(name: str, run: Run) -> str:
    trunk = run.config.model.hybrid_layer_pattern.replace("|", "")
    number = re.fullmatch(r"layers\.(\d+)", name)
    kind = KINDS.get(trunk[int(number[1]) :][:1]) if number else None
    return f"{number[1]} {kind.name}" if number and kind else name


def draw_layers(kind: str, run: Run) -> str | None:
    """In a long run, each column shows the largest of neighbouring values, so that no spike is lost."""
    names = sorted((name.partition("/")[2] for name in run.columns if name.startswith(f"{kind}/")), key=_in_order)
    series = [run.series(f"{kind}/{name}", by_step=True) for name in names]
    if not series or not len(steps := np.unique(np.concatenate([steps for steps, _ in series]))):
        return None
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
