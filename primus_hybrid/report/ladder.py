"""A ladder's results: which rungs count, the law through them, and the loss that it predicts for the experiment."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from primus_hybrid.report.charts import as_svg, line_style
from primus_hybrid.report.scaling_law import CONFIDENCE, Prediction, Result, predict
from primus_hybrid.report.study import Study, left_out_lines
from primus_hybrid.run import RunFolder
from primus_hybrid.run.curves import Ending
from primus_hybrid.run.ladder import LadderRecord, Rung
from primus_hybrid.units import count, device_hours, rounded

LARGEST_RISE = 1.05
"""A rung that ends this far above a shorter one of its width has diverged."""


def _ending(folder: Path, rung: Rung) -> Ending:
    return Ending.read(RunFolder(folder / rung.name).metrics_file, rung.steps)


def _flaw(rung: Rung, ending: Ending, earlier: list[Result]) -> str | None:
    if flaw := ending.flaw(by_validation=True):
        return flaw
    if ending.step > rung.steps:
        return f"it has been trained beyond its {rung.steps:,} steps"
    assert ending.val_loss is not None
    if ending.val_loss <= 0:
        return "its validation loss is not above 0"
    if ending.first_loss and ending.val_loss >= ending.first_loss:
        return "it has diverged: its loss is no lower than at its first step"
    for shorter, loss in earlier:
        if shorter.width == rung.width and ending.val_loss > LARGEST_RISE * loss:
            return f"it has diverged: its loss of {ending.val_loss:.4f} is far above the {loss:.4f} of {shorter.name}"
    return None


def _sorted_out(folder: Path, rungs: list[Rung]) -> tuple[list[Result], dict[str, str]]:
    """The rungs that count, and by name the reason for each that does not."""
    results: list[Result] = []
    left_out = {}
    for rung in sorted(rungs, key=lambda rung: (rung.width, rung.tokens)):
        ending = _ending(folder, rung)
        if flaw := _flaw(rung, ending, results):
            left_out[rung.name] = flaw
        elif ending.val_loss:
            results.append((rung, ending.val_loss))
    return results, left_out


def _findings(record: LadderRecord, prediction: Prediction, results: list[Result], measured: float | None) -> list[str]:
    own, cost, law, held_out = record.experiment, record.cost, prediction.law, prediction.held_out
    lines = []
    if prediction.loss and prediction.interval:
        low, high = prediction.interval
        ratio = own.flops / max(rung.flops for rung, _ in results)
        lines.append(
            f"The experiment's predicted validation loss is {prediction.loss:.4f} ({CONFIDENCE:.0%} interval: "
            f"{low:.4f} to {high:.4f}), at {rounded(ratio)} times the compute of the largest rung."
        )
    else:
        lines.append(f"There is no prediction. {prediction.reason}")
    if measured:
        error = f" The prediction is off by {prediction.loss / measured - 1:+.2%}." if prediction.loss else ""
        lines.append(f"The experiment has trained, and reached {measured:.4f}.{error}")
    lines.append(
        f"It is {record.model} at width {own.width:,}, with {count(own.parameters)} parameters in its layers, on "
        f"{count(own.tokens)} tokens. The planner estimates {rounded(cost.gpu_hours)} {device_hours(cost.hardware)} "
        f"({rounded(cost.gpu_hours / cost.spread)} to {rounded(cost.gpu_hours * cost.spread)}) on {cost.gpus} x "
        f"{cost.hardware}."
    )
    if law:
        lines.append(
            f"The law is {law.E:.4g} + {law.A:.4g} / N^{law.alpha:.3f} + {law.B:.4g} / D^{law.beta:.3f}, and the rungs "
            f"scatter about it by {prediction.noise:.2%}."
        )
    if held_out:
        lines.append(
            f"Held out, {held_out.run} is predicted at {held_out.predicted_loss:.4f} and has {held_out.loss:.4f}, an "
            f"error of {held_out.error:+.2%} at {held_out.compute_ratio:.2g} times the compute of the rest."
        )
    return lines


def _chart(own: Rung, prediction: Prediction, results: list[Result], measured: float | None) -> str:
    def fill(figure: Figure) -> None:
        axes, law = figure.subplots(), prediction.law
        for index, width in enumerate(sorted({rung.width for rung, _ in results})):
            rungs, losses = zip(*(result for result in results if result[0].width == width), strict=True)
            flops, colour = [rung.flops for rung in rungs], line_style(index)[0]
            axes.plot(flops, losses, "o", color=colour, markersize=4, label=f"width {width:,}")
            if law:
                shares = np.geomspace(rungs[0].tokens / rungs[-1].tokens, 1, 20)
                fitted = [law.loss(rungs[-1].parameters, share * rungs[-1].tokens) for share in shares]
                axes.plot(shares * flops[-1], fitted, color=colour, linewidth=1)
        if prediction.loss and prediction.interval:
            low, high = prediction.interval
            bar = [[prediction.loss - low], [high - prediction.loss]]
            axes.errorbar([own.flops], [prediction.loss], bar, fmt="D", color="black", capsize=3, label="predicted")
        if measured:
            axes.plot([own.flops], [measured], "x", color="#c00000", markersize=8, label="measured", zorder=3)
        axes.set(xscale="log", xlabel="training FLOPs", ylabel="nats per token")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0e}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(color="#e6e6e6", linewidth=0.6)
        axes.legend(frameon=False)

    return as_svg("ladder", fill)


def _table(results: list[Result], prediction: Prediction) -> list[list[str]]:
    law = prediction.law
    table = [["Rung", "Parameters", "Tokens", "FLOPs", "Validation loss", "By the law"]]
    for rung, loss in results:
        fitted = f"{law.loss(rung.parameters, rung.tokens):.4f}" if law else ""
        sizes = count(rung.parameters), count(rung.tokens), f"{rung.flops:.2e}"
        table.append([rung.name, *sizes, f"{loss:.4f}", fitted])
    return table


def _as_json(value: Any) -> Any:
    return value and dataclasses.asdict(value)


def ladder_study(folder: Path, record: LadderRecord) -> Study:
    own, cost = record.experiment, record.cost
    results, left_out = _sorted_out(folder, record.rungs)
    prediction = predict(results, own)
    ending = _ending(folder, own)
    measured = ending.val_loss if ending.step == own.steps else None
    figures = {
        "predicted_loss": prediction.loss,
        "predicted_loss_interval": prediction.interval,
        "reason": prediction.reason,
        "measured_loss": measured,
        "estimated_gpu_hours": cost.gpu_hours,
        "estimated_gpu_hours_range": [cost.gpu_hours / cost.spread, cost.gpu_hours * cost.spread],
        "experiment": _as_json(own) | {"gpus": cost.gpus, "hardware": cost.hardware, "assumption": cost.assumption},
        "law": _as_json(prediction.law),
        "noise": prediction.noise,
        "held_out": _as_json(prediction.held_out),
        "rungs": [_as_json(rung) | {"val_loss": loss} for rung, loss in results],
        "left_out": left_out,
        "caveats": record.caveats,
    }
    findings = [*_findings(record, prediction, results, measured), *record.caveats, *left_out_lines(left_out)]
    charts = [("Validation loss against compute", _chart(own, prediction, results, measured))] if results else []
    return Study("Ladder", findings, _table(results, prediction), charts, figures)
