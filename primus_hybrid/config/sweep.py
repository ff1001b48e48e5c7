"""Hydra's multirun: from overrides with several values to one run for each combination."""

import hashlib
import itertools
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.bucket import Location, refuse_url
from primus_hybrid.config.compose import COMMAND_LINE, read_layers
from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.layers import REMOTE_RUN_DIR, RUN_DIR, Layers
from primus_hybrid.config.overrides import split_overrides, unquoted
from primus_hybrid.config.resolve import resolve_config
from primus_hybrid.config.schedules import BLEND_SCHEDULE
from primus_hybrid.config.schema import BARE_NAMES, SETTINGS
from primus_hybrid.config.start import find_start
from primus_hybrid.config.values import setting_value
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

MOST_RUNS = 1000
_VALUE = re.compile(r"""(?:'[^']*'|"[^"]*"|\[[^]]*\]|\$\{[^}]*\}|[^,])*""")
"""Up to the next comma outside quotes and brackets."""
_WEIGHT = re.compile(r"\s*[\w.+-]+=")


@dataclass(frozen=True)
class Combination:
    name: str
    """Of its folder. It depends on the values alone, so a sweep may be reordered or widened and still resumes."""
    layers: Layers
    """Without the `branch`, so that they can be checked before the parent has trained."""
    parent: tuple[RunFolder, int] | None = None
    """An earlier run of the sweep, and its step from which this one branches."""
    nproc: int | None = None
    """Its ranks on this node, if it has not those of the sweep."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(Resolver(self.layers.values)["run_dir"]))

    @property
    def branch(self) -> str | None:
        return f"{self.parent[0]}@{self.parent[1]}" if self.parent else None


def in_folder(layers: Layers, common: Layers, name: str) -> Layers:
    """The layers, with the folder of that name below the `run_dir` of `common`, and below its bucket."""
    given = Resolver(common.values)
    refuse_url(given["run_dir"], "run_dir")
    folders = {RUN_DIR: str(Path(given["run_dir"], name))}
    if given["remote_run_dir"]:
        folders[REMOTE_RUN_DIR] = str(Location.parse(given["remote_run_dir"]) / name)
    return layers.then(Layers(user=folders))


def _choices(key: str, text: str) -> list[str]:
    if numbers := re.fullmatch(r"range\((\d+), *(\d+)(?:, *([1-9]\d*))?\)", text):
        return [str(n) for n in range(int(numbers[1]), int(numbers[2]), int(numbers[3] or 1))[: MOST_RUNS + 1]]
    if inner := re.fullmatch(r"choice\((.*)\)", text):
        text = inner[1]
    parts: list[str] = []
    at = 0
    while at <= len(text) and (part := _VALUE.match(text, at)):
        is_next_weight = parts and BARE_NAMES.get(key, key) == BLEND_SCHEDULE and _WEIGHT.match(part[0])
        parts.append(f"{parts.pop()},{part[0]}" if is_next_weight else part[0].strip())
        at = part.end() + 1
    setting = SETTINGS.get(BARE_NAMES.get(key, key))
    is_list = setting is not None and typing.get_origin(setting.type) is list
    return [text] if len(parts) == 1 or (is_list and not all(part.startswith("[") for part in parts)) else parts


def _label(key: str, text: str) -> str:
    """`1e-3` and `0.001` are one run."""
    name, text = BARE_NAMES.get(key, key), unquoted(text)
    value = setting_value(name, text, COMMAND_LINE) if name in SETTINGS and "${" not in text else text
    written = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    written = written.lower() if value is None or isinstance(value, bool) else written
    safe = re.sub(r"[^\w.+-]", "_", written)[-40:]
    digest = "" if safe == written else "-" + hashlib.sha256(written.encode()).hexdigest()[:6]
    return f"{key.rpartition('.')[2]}={safe}{digest}"


def combinations(source: str, overrides: Sequence[str], config_dir: Path | None = None) -> list[Combination]:
    """Each run's folder lies below `run_dir`. Every config is checked before any run starts."""
    choices = {key: _choices(key, text) for key, text in split_overrides(overrides, keep_quotes=True)}
    swept = sorted((key for key in choices if len(choices[key]) != 1), key=lambda key: key.rpartition(".")[2])
    if not swept:
        raise UserError(
            "-m has nothing to sweep. Give a setting several values, as in lr=1e-3,3e-3 or seed=range(1,4)."
        )
    if any(key.endswith("run_dir") for key in swept):
        raise UserError(
            "run_dir cannot be swept: each run gets a folder below it. Give one, in quotes if it has a comma."
        )
    picks = list(itertools.islice(itertools.product(*choices.values()), MOST_RUNS + 1))
    if not 0 < len(picks) <= MOST_RUNS:
        raise UserError(f"A sweep has 1 to {MOST_RUNS} runs. Check the values of {', '.join(swept)}.")
    fixed = [f"{key}={values[0]}" for key, values in choices.items() if key not in swept]
    runs: dict[str, Layers] = {}
    for pick in (dict(zip(choices, values, strict=True)) for values in picks):
        layers = read_layers(source, [f"{key}={text}" for key, text in pick.items()], config_dir)
        name = "_".join(_label(key, pick[key]) for key in swept)
        if name in runs:
            raise UserError(f"The sweep gives {name} twice. Remove one.")
        is_default_folder = RUN_DIR in layers.defaults
        common = read_layers(source, fixed, config_dir) if is_default_folder else layers
        runs[name] = in_folder(layers, common, name)
    return [Combination(name, layers) for name, layers in _validating_alike(runs, swept).items()]


def _validating_alike(runs: dict[str, Layers], swept: list[str]) -> dict[str, Layers]:
    """Gives every run the first one's number of validation samples, which would otherwise follow its batch.

    The first is one that has begun, so that runs which are added to a sweep compare with those that it has.
    """
    configs = []
    for name, layers in runs.items():
        try:
            configs.append(resolve_config(layers, find_start(layers)))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    if any(key.endswith(("eval_iters", "eval_samples")) for key in swept):
        return runs
    begun = [config for config in configs if config.start and config.start.kind == "resume"]
    samples = (begun or configs)[0].training.eval_samples
    if all(config.training.eval_samples == samples for config in configs):
        return runs
    return {name: layers.then(Layers(user={"training.eval_samples": samples})) for name, layers in runs.items()}
