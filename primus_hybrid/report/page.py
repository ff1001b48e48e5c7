"""Puts the page together. The template escapes everything but the charts."""

import json
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from primus_hybrid.config.layers import REMOTE_RUN_DIR, RUN_DIR
from primus_hybrid.config.saved import shareable
from primus_hybrid.errors import UserError
from primus_hybrid.report.charts import (
    CHARTS,
    FIGURES,
    draw,
    draw_evaluations,
    draw_layers,
    draw_sources,
    last_scores,
    line_style,
    short_number,
)
from primus_hybrid.report.goodput import TITLES, goodput
from primus_hybrid.report.runs import RunData
from primus_hybrid.report.study import Study
from primus_hybrid.run.curves import RECENT_STEPS
from primus_hybrid.units import duration

MOST_EVENTS = 200
_PLACES = (RUN_DIR, REMOTE_RUN_DIR)
OWN_TITLE = b"<title>Training report: "


def write_report(folders: Sequence[str | Path], out: Path, study: Study | None = None) -> None:
    if out.suffix not in (".html", ".htm"):
        raise UserError(f"--out {out} must name an .html file.")
    if out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            if OWN_TITLE not in file.read(400):
                raise UserError(f"{out} exists, and is not one of our reports. Choose another place with --out.")
    if not folders:
        raise UserError("No run there has logged a step yet. Try again after the first one.")
    page = render([RunData.read(folder) for folder in folders], study)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another place with --out.") from error


def render(runs: Sequence[RunData], study: Study | None = None) -> str:
    """A study has too many runs for the charts that each run has to itself."""
    settings = [{name: _shown(value) for name, value in _settings(run).items()} for run in runs]
    rows = {name: [values.get(name, "") for values in settings] for name in settings[0] if name not in _PLACES}
    in_detail = [] if study else list(zip(_names(runs), runs, strict=True))
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("page.html").render(
        runs=[
            {"name": name, "style": line_style(index), "summary": _summary(run)}
            | {"events": _events(run), "peaks": run.peaks(), "folder": shlex.quote(str(run.folder))}
            | {"time": _time(run), "failures": run.time.summary()["failures"][-MOST_EVENTS:]}
            | {"layers": [] if study else _layer_charts(run)}
            for index, (name, run) in enumerate(zip(_names(runs), runs, strict=True))
        ],
        charts=[(chart.title, svg) for chart in CHARTS if (svg := draw(chart, runs))]
        + [(f"Validation loss by source: {name}", svg) for name, run in in_detail if (svg := draw_sources(run))],
        study=study,
        evaluations=draw_evaluations(runs),
        scores=last_scores(runs),
        differences={name: values for name, values in rows.items() if len(set(values)) > 1},
        shared={name: values[0] for name, values in rows.items() if len(set(values)) == 1},
        recent_steps=RECENT_STEPS,
        time_titles=TITLES.values(),
    )


def _layer_charts(run: RunData) -> list[tuple[str, str]]:
    return [(title, svg) for kind, title in FIGURES.items() if (svg := draw_layers(kind, run))]


def _settings(run: RunData) -> dict[str, Any]:
    sections = shareable(run.config)
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


def _events(run: RunData) -> list[tuple[str, str]]:
    """The steps and the text of each. Skips in a row are one entry."""
    spans: list[tuple[int, int, str]] = []
    for event in run.events:
        if spans and spans[-1][1:] == (event.step - 1, event.text):
            spans[-1] = spans[-1][0], event.step, event.text
        else:
            spans.append((event.step, event.step, event.text))
    rows = [(f"{first:,} to {last:,}" if last > first else f"{first:,}", text) for first, last, text in spans]
    if len(rows) > MOST_EVENTS:
        return [("", f"{len(rows) - MOST_EVENTS:,} earlier events are left out."), *rows[-MOST_EVENTS:]]
    return rows


def _time(run: RunData) -> list[str]:
    account = run.time
    if not account.total:
        return []
    shares = (f"{duration(seconds)} ({seconds / account.total:.1%})" for seconds in account.seconds.values())
    return [f"{goodput([account]):.1%}", f"{len(account.attempts):,}", *shares]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _names(runs: Sequence[RunData]) -> list[str]:
    """Each folder's path from where they part."""
    if any(run.folder.place for run in runs):
        return [str(run.folder) for run in runs]
    folders = [run.folder.path.resolve() for run in runs]
    root = os.path.commonpath([folder.parent for folder in folders])
    return [str(folder.relative_to(root)) for folder in folders]


def _summary(run: RunData) -> dict[str, str]:
    def figure(metric: str, reduce: Callable[[np.ndarray], Any], form: str) -> str:
        values = run.series(metric)[1]
        return format(reduce(values), form) if len(values) else ""

    return {
        "Model": run.config.model.preset,
        "Step": f"{run.steps[-1]:,.0f} of {run.config.training.train_iters or 0:,}",
        "Tokens": short_number(run.tokens[-1]),
        "Loss": figure("loss", lambda values: values[-RECENT_STEPS:].mean(), ".4f"),
        "Validation loss": figure("val_loss", lambda values: values[-1], ".4f"),
        "Tokens/s": figure("tokens_per_s", np.median, ",.0f"),
        "TFLOP/s per device": figure("tflops", np.median, ".3g"),
        "Peak GiB": figure("memory_bytes", lambda values: values.max() / 2**30, ".2f"),
        "Skipped steps": f"{sum(event.kind == 'skip' for event in run.events):,}",
    }
