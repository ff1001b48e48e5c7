"""From a name or file and overrides to a checked `Config`.

Lowest priority first: the schema's defaults, the model and hardware presets, the files that an experiment builds on,
the experiment, the overlay of the GPU, and the command line.
"""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from primus_hybrid.config import catalog, primus
from primus_hybrid.config.checks import check
from primus_hybrid.config.files import HYDRA_VARIABLE, Ancestry, dump_yaml, read_yaml, substitute
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.resolve import default_run_dir, resolve
from primus_hybrid.config.schema import Config
from primus_hybrid.config.values import Values, flatten, setting_name, setting_value
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import detected_profile

GROUPS = ("model", "hardware")
BUDGET = "hardware.memory_budget_gib"
"""The one hardware setting that is the user's and never a profile's."""
COMMAND_LINE = "command line"
# Setting the first of a pair in a later source makes an earlier source's second one stale.
SUPERSEDES = {
    "training.train_tokens": "training.train_iters",
    "optimizer.lr_warmup_tokens": "optimizer.lr_warmup_iters",
    "data.train_data_path": "data.mock_data",
}


@dataclass
class Source:
    """What one or more files, or a command line, say."""

    presets: dict[str, str] = field(default_factory=dict)
    values: Values = field(default_factory=dict)

    def then(self, later: "Source") -> "Source":
        stale = {SUPERSEDES.get(name) for name in later.values}
        # A saved config spells a whole preset out, which would hide one that is chosen afterwards.
        for group, spelt_out in (("model", "model.preset"), ("hardware", "hardware.profile")):
            if group in later.presets and spelt_out in self.values:
                stale |= {name for name in self.values if name.startswith(f"{group}.") and name != BUDGET}
        values = {name: value for name, value in self.values.items() if name not in stale}
        return Source(self.presets | later.presets, values | later.values)


def _read_experiment(path: Path, ancestry: Ancestry, children: tuple[Path, ...] = ()) -> Source:
    document = substitute(ancestry.read(path, children), HYDRA_VARIABLE, path)
    entries = []
    for name in ("extends", "defaults"):
        listed = document.pop(name, None) or []
        entries += listed if isinstance(listed, list) else [listed]
    entries += [{group: document.pop(group)} for group in GROUPS if isinstance(document.get(group), str)]
    own = Source(values=flatten(document, str(path)))
    if own.values.get("hardware.detected"):
        own.values = {k: v for k, v in own.values.items() if k == BUDGET or not k.startswith("hardware.")}
    source = Source()
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            source = source.then(own)
        elif isinstance(entry, dict):
            for written, name in entry.items():
                group = str(written).removeprefix("override ").lstrip("/")
                if group not in GROUPS:
                    raise UserError(f"{path}: defaults has no group {written!r}. The groups are model and hardware.")
                source = source.then(Source({group: catalog.preset_name(group, str(name))}))
        else:
            parent, _ = catalog.find_experiment(str(entry), path.parent)
            source = source.then(_read_experiment(parent, ancestry, (*children, path)))
    return source


def read_overrides(pairs: list[tuple[str, str]]) -> Source:
    source = Source()
    for written, text in pairs:
        if written in GROUPS:
            source.presets[written] = catalog.preset_name(written, text)
        else:
            name = setting_name(written, COMMAND_LINE)
            source.values[name] = setting_value(name, text, COMMAND_LINE)
    return source


def _nest(values: Values) -> dict[str, dict[str, Any]]:
    nested: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, _, setting = name.partition(".")
        nested.setdefault(section, {})[setting] = value
    return nested


def _assign(config: Config, values: Values) -> Config:
    for section, settings in _nest(values).items():
        vars(getattr(config, section)).update(copy.deepcopy(settings))
    return config


@cache
def _preset(group: str, name: str) -> Values:
    return flatten({group: catalog.preset_values(group, name)}, f"{group} preset {name}")


def _overlay(name: str, profile: str, source: Source) -> Source:
    """The GPU's batch sizes for a shipped experiment. On real data the GPU must not change the maths."""
    path = catalog.EXPERIMENTS / profile.upper() / name
    if not path.is_file():
        return Source()
    overlay = _read_experiment(path, Ancestry()).values
    values = {"training.max_micro_batch_size": overlay["training.micro_batch_size"]}
    if source.values.get("data.mock_data") or not source.values.get("data.train_data_path"):
        values["training.global_batch_size"] = overlay["training.global_batch_size"]
    return Source(values=values)


def _origin(load: str, run_dir: str) -> tuple[Path, Config]:
    """The run whose model and tokenizer a `load` continues. Once begun, the new run no longer needs the old one."""
    for folder in (Path(run_dir), split_run_reference(load)[0]):
        if (folder / "config.yaml").is_file() and any(folder.glob("checkpoints/step_*")):
            return folder, read_run_config(folder)
    raise UserError(f"load={load}: there is no run with a checkpoint there. Give a run folder, or RUN@STEP.")


def split_run_reference(reference: str) -> tuple[Path, int | None]:
    """`RUN`, `RUN@STEP` or the path of one checkpoint."""
    folder, at, step = reference.rpartition("@")
    if at and step.isdigit() and not Path(reference).is_dir():
        return Path(folder).expanduser(), int(step)
    path = Path(reference).expanduser()
    if path.parent.name == "checkpoints" and path.name.removeprefix("step_").isdigit():
        return path.parent.parent, int(path.name.removeprefix("step_"))
    return path, None


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Composes and checks a config. `source` is a shipped experiment's name, one of our files, or one of Primus's."""
    path, bare_name = catalog.find_experiment(str(source))
    pairs = list(split_overrides(overrides))
    notes: list[str] = []
    exports: dict[str, str] = {}
    if primus.is_experiment(path):
        translation = primus.translate(path, pairs)
        written = Source(translation.presets, translation.values)
        pairs, notes, exports = translation.overrides, translation.notes, translation.exports
    else:
        written = _read_experiment(path, Ancestry())
    if path.name == "config.yaml" and (path.parent / "checkpoints").is_dir():
        # A run's own config means that run, wherever it has been moved.
        written.values["checkpoint.run_dir"] = str(path.parent)
    typed = read_overrides(pairs)
    stated = written.then(typed)
    named = stated.presets.get("hardware") or stated.values.get("hardware.profile")
    profile = catalog.preset_name("hardware", named or detected_profile())
    if bare_name:
        stated = written.then(_overlay(path.name, profile, stated)).then(typed)
    values = _preset("hardware", profile) | {"hardware.detected": not named}
    if "model" in stated.presets:
        values |= _preset("model", stated.presets["model"])
    run_dir = stated.values.get("checkpoint.run_dir") or default_run_dir(
        path, stated.values, typed.presets.get("model")
    )
    if load := stated.values.get("checkpoint.load"):
        folder, origin = _origin(load, run_dir)
        if "model" not in typed.presets:
            values |= {f"model.{name}": value for name, value in dataclasses.asdict(origin.model).items()}
            values["model.hybrid_layer_pattern"] = origin.model.hybrid_layer_pattern.replace("|", "")
            notes.append(f"The model ({origin.model.preset}) is that of {folder}.")
        stated.values["model.vocab_size"] = origin.model.vocab_size
        if "data.tokenizer_model" not in typed.values:
            stated.values["data.tokenizer_model"] = origin.data.tokenizer_model
    config = _assign(Config(), values | stated.values | {"checkpoint.run_dir": run_dir})
    config.notes, config.exports = notes, exports
    shipped = path.resolve().is_relative_to(catalog.EXPERIMENTS.resolve())
    batch_sizes = ["global_batch_size", *(["micro_batch_size", "max_micro_batch_size"] if shipped else [])]
    config.defaulted |= {name for name in batch_sizes if f"training.{name}" not in typed.values}
    if "parallel.overlap_grad_reduce" not in stated.values:
        config.defaulted.add("overlap_grad_reduce")
    resolve(config)
    check(config)
    return config


def read_run_config(run_dir: Path) -> Config:
    """The config that a run saved, as it is. It may be a stranger's, so no variable is read into it."""
    path = run_dir / "config.yaml"
    if not path.is_file():
        raise UserError(f"{run_dir} is not a run folder: it has no config.yaml.")
    return _assign(Config(), flatten(read_yaml(path), str(path)))


def config_yaml(config: Config) -> str:
    sections = dataclasses.asdict(config)
    if not config.annotation.source:
        del sections["annotation"]
    return dump_yaml(sections)


def overlay_yaml(source: str, overrides: Sequence[str], extra: Values) -> str:
    """A file that says what `source` with these overrides says, and then `extra`."""
    path, bare_name = catalog.find_experiment(source)
    if primus.is_experiment(path):
        document = dataclasses.asdict(load_config(source, overrides))
        return dump_yaml({section: document[section] | _nest(extra).get(section, {}) for section in document})
    typed = read_overrides(list(split_overrides(overrides)))
    base = path.stem if bare_name else str(path.resolve())
    defaults = [base, *({group: name} for group, name in typed.presets.items()), "_self_"]
    return dump_yaml({"defaults": defaults, **_nest(typed.values | extra)})
