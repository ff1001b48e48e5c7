"""The steps, tokens and seconds that variants of a run need to reach the first variant's final validation loss."""

import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_hybrid.bench import results, suite
from primus_hybrid.bench.process import Children, Failure, Refused, trial
from primus_hybrid.config import Config
from primus_hybrid.config.compose import read_layers
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.validation import other_measure, require_validation
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.data.files import Purpose, list_files
from primus_hybrid.errors import UserError
from primus_hybrid.launch.dry_run import dry_run
from primus_hybrid.planning.machine import requested_topology
from primus_hybrid.run.curves import Point, arrival, curve
from primus_hybrid.units import aligned

VALIDATIONS = 20
OWN = {"save_checkpoints": "false", "tensorboard": "false", "diagnostics_interval": "0"}
COLUMNS = {
    "final_val_loss": ("final val_loss", ".4f"),
    "steps": ("steps", ".0f"),
    "tokens": ("tokens", ".3g"),
    "seconds": ("seconds", ".1f"),
    "steps_ratio": ("gain in steps", ".2f"),
    "tokens_ratio": ("gain in tokens", ".2f"),
    "seconds_ratio": ("gain in seconds", ".2f"),
}
"""The title and the format of each figure."""


@dataclass(frozen=True)
class Variant:
    name: str
    words: list[str]
    """For `train`, without the seed."""
    config: Config


def _keys(words: Sequence[str]) -> set[str]:
    return {name.rpartition(".")[2] for name, _ in split_overrides(words)}


def _over(words: Sequence[str], defaults: dict[str, Any]) -> list[str]:
    return [*(f"{key}={value}" for key, value in defaults.items() if key not in _keys(words)), *words]


def _words(variant: str) -> list[str]:
    try:
        return shlex.split(variant)
    except ValueError as error:
        raise UserError(f"The variant {variant!r} cannot be read: {error}.") from None


def _require_files(blend: list[str], purpose: Purpose) -> None:
    for source in parse_blend(blend) if blend else []:
        if source.weight != 0:
            list_files(source.paths, purpose)


def make_variants(experiment: str, common: Sequence[str], names: Sequence[str], nproc: int | None) -> list[Variant]:
    """Checked, so that a mistake in the last stops the comparison before the first has trained."""
    if len(set(names)) < max(len(names), 2):
        raise UserError("Give at least two different --variants, such as: --variants optimizer=adam optimizer=muon")
    stated = [[*common, *_words(name)] for name in names]
    for own in sorted(set().union(*map(_keys, stated)) & {"seed", "run_dir", *OWN}):
        raise UserError(f"The comparison sets {own} itself. {'Give --seeds' if own == 'seed' else 'Leave it out'}.")
    first = dry_run(read_layers(experiment, stated[0]), nproc)
    require_validation(first, "Time to loss")
    interval = max((first.training.train_iters or 0) // VALIDATIONS, 1)
    variants = []
    for name, words in zip(names, stated, strict=True):
        # A variant with another batch would otherwise validate on another number of samples.
        samples = {} if "eval_iters" in _keys(_words(name)) else {"eval_samples": first.training.eval_samples}
        words = _over(words, OWN | samples | {"eval_interval": interval})
        config = dry_run(read_layers(experiment, words), nproc)
        if key := other_measure(first, config):
            raise UserError(
                f"`{name}` has another {key} than `{names[0]}`, so their validation losses cannot be compared. "
                "Give every variant the same."
            )
        _require_files(config.data.train_data_path, "train")
        _require_files(config.data.valid_data_path, "validate")
        variants.append(Variant(name, ["--config", experiment, *words], config))
    return variants


def _train(variant: Variant, seed: int, nproc: int | None, children: Children) -> dict[str, Any]:
    run = {"variant": variant.name, "seed": seed}
    try:
        ranks = requested_topology(variant.config, nproc).local_ranks
        with trial(children, [*variant.words, f"seed={seed}"], ranks) as folder:
            records = list(folder.metrics_file.read())
        points = curve(records)
        if not points or points[-1]["step"] != variant.config.training.train_iters:
            raise Failure("it has no finite validation loss at its last step")
    except Refused as refusal:
        raise UserError(f"`{variant.name}`: {str(refusal).removeprefix('error: ')}") from None
    except Failure as failure:
        return run | {"status": "failed", "reason": str(failure)}
    return run | {"status": "ok", "curve": points}


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    return {"mean": statistics.mean(values), "least": min(values), "most": max(values)} if values else None


def summarise(runs: Sequence[dict[str, Any]], names: Sequence[str]) -> list[dict[str, Any]]:
    """Each seed's target is the baseline's last loss on that seed. A variant has ratios only if it always arrives."""
    curves = {(run["variant"], run["seed"]): run["curve"] for run in runs if run["status"] == "ok"}
    targets = {seed: points[-1]["val_loss"] for (name, seed), points in curves.items() if name == names[0]}

    def arrived(name: str, seed: int) -> Point | None:
        return arrival(curves.get((name, seed), []), targets[seed])

    summaries = []
    for name in names:
        arrivals = [(arrived(name, seed), arrived(names[0], seed)) for seed in targets]
        pairs = [(own, first) for own, first in arrivals if own and first]
        counted = pairs if len(pairs) == len(targets) else []
        summaries.append(
            {
                "name": name,
                "seeds": len(targets),
                "reached": len(pairs),
                "missed_seeds": [seed for seed in targets if (name, seed) in curves and not arrived(name, seed)],
                "final_val_loss": _spread([points[-1]["val_loss"] for (it, _), points in curves.items() if it == name]),
                "steps": _spread([own["step"] for own, _ in counted]),
                "tokens": _spread([own["tokens"] for own, _ in counted]),
                "seconds": _spread([own["seconds"] for own, _ in counted]),
                "steps_ratio": _spread([first["step"] / own["step"] for own, first in counted]),
                "tokens_ratio": _spread([first["tokens"] / own["tokens"] for own, first in counted]),
                "seconds_ratio": _spread([first["seconds"] / own["seconds"] for own, first in counted]),
            }
        )
    return summaries


def lines(summaries: Sequence[dict[str, Any]]) -> list[str]:
    def cell(spread: dict[str, float] | None, style: str) -> str:
        return "-" if spread is None else "{mean:{0}} ({least:{0}}-{most:{0}})".format(style, **spread)

    table = [["mean (least-most)", "reached", *(title for title, _ in COLUMNS.values())]]
    for it in summaries:
        cells = (cell(it[key], style) for key, (_, style) in COLUMNS.items())
        table.append([it["name"], f"{it['reached']} of {it['seeds']}", *cells])
    missed = [
        f"`{it['name']}` never reached the final loss of `{summaries[0]['name']}` with seed "
        f"{', '.join(map(str, it['missed_seeds']))}, so it has no time and no gain."
        for it in summaries
        if it["missed_seeds"]
    ]
    return [*aligned(table), *missed]


def compare(
    variants: Sequence[Variant], seeds: Sequence[int], nproc: int | None, out: Path, say: suite.Say
) -> dict[str, Any]:
    """The variants take turns within each seed, so that a machine's drift falls on all alike."""
    children, names = Children(suite.logs_beside(out)), [variant.name for variant in variants]
    report: dict[str, Any] = suite.begin_report(children, [], out, say) | {"runs": []}
    report["commands"] = {variant.name: variant.words for variant in variants}
    for seed in seeds:
        for variant in variants:
            run = _train(variant, seed, nproc, children)
            report["runs"].append(run)
            report["variants"] = summarise(report["runs"], names)
            results.save(report, out)
            ending = f"val_loss {run['curve'][-1]['val_loss']:.4f}" if "curve" in run else f"FAILED: {run['reason']}"
            say(f"seed {seed}, {variant.name}: {ending}")
    say("\n".join(lines(report["variants"])))
    return report
