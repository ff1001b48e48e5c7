"""From a name or file and overrides to the layers of a run's values. It reads YAML, and no run's checkpoints.

Lowest priority first: the model and hardware presets, the files that an experiment builds on, the experiment, the
overlay of the GPU, and the command line.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from primus_hybrid import log
from primus_hybrid.bucket import is_url
from primus_hybrid.config import catalog, primus
from primus_hybrid.config.derived import Resolver, default_run_dir
from primus_hybrid.config.files import HYDRA_VARIABLE, Ancestry, substitute
from primus_hybrid.config.interpolation import names_a_setting, value_or_reference
from primus_hybrid.config.layers import (
    BATCH,
    PRESET,
    PRESET_KEYS,
    REMOTE_RUN_DIR,
    RUN_DIR,
    Layers,
    Values,
    chosen_preset,
    without,
)
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.pattern import Pattern
from primus_hybrid.config.saved import is_saved_config, saved_provenance
from primus_hybrid.config.schema import Config, HardwareConfig, bare_name, default_value
from primus_hybrid.config.values import flatten, setting_name
from primus_hybrid.config.width import check_saved_width, widened
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import detected_profile
from primus_hybrid.run import RunFolder

COMMAND_LINE = "command line"
_LARGEST_MICRO_BATCH = "training.max_micro_batch_size"
Document = dict[str, Any]


@cache
def shipped_preset(group: str, name: str) -> Values:
    return flatten({group: catalog.preset_values(group, name)}, f"{group} preset {name}")


def detected_hardware() -> HardwareConfig:
    return Config.of(shipped_preset("hardware", detected_profile()) | {"hardware.detected": True}).hardware


def _saved_config(document: Document, path: Path) -> Layers:
    model = document.get("model")
    if isinstance(model, dict) and model.get("hybrid_layer_pattern"):
        # First, because an unknown mixer is the cause of any unknown option.
        Pattern.parse(str(model["hybrid_layer_pattern"]))
    provenance = saved_provenance(document, str(path))
    check_saved_width(provenance.resolved, str(path))
    # What it left to a rule stays so, even if the run that it resumes or branches from has a stated value.
    left_open = {name: None for name in provenance.derived if default_value(name) is None}
    layers = replace(provenance.layers, saved=provenance.layers.saved | left_open)
    literal = [name for name, value in layers.saved.items() if names_a_setting(value)]
    if literal:
        log.note(f"In a saved config, the ${{...}} of {bare_name(literal[0])} stays as it is written.")
    if layers.saved.get("hardware.detected"):  # This machine detects its own.
        detected = layers.saved_for_preset("hardware")
        layers = replace(layers, saved=without(layers.saved, detected), stated_in_saved=layers.stated - detected)
    run = RunFolder(path.parent)
    is_in_a_run = run.config_file == path and run.checkpoints_folder.is_dir()
    return replace(layers, saved_by=run.path if is_in_a_run else None)


@dataclass
class _Reader:
    config_dir: Path | None
    ancestry: Ancestry = field(default_factory=Ancestry)
    open_files: list[Path] = field(default_factory=list)

    def _walk(self, path: Path, own: Callable[[Document], Layers], parent: Callable[[Any], Layers]) -> Layers:
        """A file and all that its `defaults` and `extends` name, in their order. `_self_` stands for its own values."""
        document = substitute(self.ancestry.read(path, tuple(self.open_files)), HYDRA_VARIABLE, path)
        entries = []
        for name in ("extends", "defaults"):
            listed = document.pop(name, None) or []
            entries += listed if isinstance(listed, list) else [listed]
        if "_self_" not in entries:
            entries.append("_self_")
        layers = Layers()
        self.open_files.append(path)
        for entry in entries:
            layers = layers.then(own(document) if entry == "_self_" else parent(entry))
        self.open_files.pop()
        return layers

    def _choices(self, choices: Document, path: Path) -> Layers:
        layers = Layers()
        for written, name in choices.items():
            group = str(written).removeprefix("override ").lstrip("/")
            if group not in PRESET_KEYS:
                raise UserError(f"{path}: defaults has no group {written!r}. The groups are model and hardware.")
            name = catalog.preset_name(group, str(name), self.config_dir)
            layers = layers.then(chosen_preset(group, name, by_user=not catalog.is_shipped(path)))
        return layers

    def experiment(self, path: Path) -> Layers:
        is_shipped = catalog.is_shipped(path)

        def own(document: Document) -> Layers:
            choices = {group: document[group] for group in PRESET_KEYS if isinstance(document.get(group), str)}
            document = without(document, set(choices))
            if is_saved_config(document):
                layers = _saved_config(document, path)
            else:
                values = flatten(document, str(path), value_or_reference)
                layers = Layers(defaults=values, experiment=path.stem) if is_shipped else Layers(user=values)
            return self._choices(choices, path).then(layers)

        def parent(entry: Any) -> Layers:
            if isinstance(entry, dict):
                return self._choices(entry, path)
            found, _ = catalog.find_experiment(str(entry), path, None if is_shipped else self.config_dir)
            return replace(self.experiment(found), by_name=False)

        return self._walk(path, own, parent)

    def _users_preset(self, group: str, path: Path) -> Layers:
        def own(document: Document) -> Layers:
            return Layers(user=flatten({group: document}, str(path), value_or_reference))

        def parent(entry: Any) -> Layers:
            if not isinstance(entry, str):
                raise UserError(f"{path}: defaults lists the names of {group} presets, not {entry!r}.")
            name = entry.removesuffix("@_here_").removeprefix(f"/{group}/").removesuffix(".yaml")
            assert self.config_dir
            file = self.config_dir / group / f"{name}.yaml"
            if file.is_file() and not file.samefile(path):
                return self._users_preset(group, file)
            if name.startswith("base/") and (catalog.PRESETS / group / f"{name}.yaml").is_file():
                return Layers(defaults=without(shipped_preset(group, name), {PRESET_KEYS[group]}))
            return Layers(defaults=shipped_preset(group, catalog.preset_name(group, name)))

        return self._walk(path, own, parent)

    def preset(self, group: str, name: str) -> Layers:
        """A user's hardware preset goes by the name of the profile that it extends, which says what device it is."""
        if not self.config_dir or name not in catalog.own_names(self.config_dir, group):
            return Layers(defaults=shipped_preset(group, name))
        layers = self._users_preset(group, self.config_dir / group / f"{name}.yaml")
        if group == "model":
            return layers.then(Layers(user={PRESET: name}))
        if "hardware.profile" in layers.values:
            return layers
        return Layers(defaults=shipped_preset(group, "generic")).then(layers)

    def hardware(self, layers: Layers) -> Layers:
        named = layers.presets.get("hardware") or layers.values.get("hardware.profile")
        if named:
            profile = self.preset("hardware", catalog.preset_name("hardware", named, self.config_dir))
        else:
            profile = Layers(defaults=shipped_preset("hardware", detected_profile()))
        return profile.then(Layers(defaults={"hardware.detected": not named}))


def read_overrides(pairs: Sequence[tuple[str, str]], config_dir: Path | None = None) -> Layers:
    choices, values = Layers(), {}
    for written, text in pairs:
        if written in PRESET_KEYS:
            name = catalog.preset_name(written, text, config_dir)
            choices = choices.then(chosen_preset(written, name, by_user=True))
            continue
        name = setting_name(written, COMMAND_LINE)
        try:
            values[name] = value_or_reference(name, text, COMMAND_LINE)
        except UserError as error:
            hint = " To run one for each value, add -m." if "," in text else ""
            raise UserError(f"{error}{hint}") from None
    return choices.then(Layers(user=values))


def _with_overlay(layers: Layers) -> Layers:
    """The GPU's batch sizes for a shipped experiment. On real data the GPU must not change the maths."""
    path = catalog.EXPERIMENTS / layers.values["hardware.profile"].upper() / f"{layers.experiment}.yaml"
    if not (layers.by_name and path.is_file()):
        return layers
    overlay = _Reader(None).experiment(path).values
    sizes = {_LARGEST_MICRO_BATCH: overlay["training.micro_batch_size"]}
    if Resolver(layers.values)["mock_data"]:
        sizes[BATCH] = overlay[BATCH]
    saved = layers.saved
    if saved.get(_LARGEST_MICRO_BATCH) is None and _LARGEST_MICRO_BATCH not in layers.stated:
        saved = without(saved, {_LARGEST_MICRO_BATCH})  # It was saved on a machine without this GPU.
    return replace(layers, defaults=layers.defaults | sizes, saved=saved)


def experiments_batch(layers: Layers) -> int | str | None:
    """The global batch of the shipped experiment itself, if the run's comes from us too."""
    if not layers.by_name or BATCH in layers.saved | layers.user:
        return None
    return _Reader(None).experiment(catalog.EXPERIMENTS / f"{layers.experiment}.yaml").values.get(BATCH)


def read_layers(
    source: str | Path,
    overrides: Sequence[str] = (),
    config_dir: str | Path | None = None,
    values: Values | None = None,
) -> Layers:
    """`source` is a shipped experiment's name, one of our files, or one of Primus's. `values` come last."""
    folder = None if config_dir is None else Path(config_dir).expanduser()
    if folder and not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    reader = _Reader(folder)
    in_bucket = RunFolder.parse(str(source).removesuffix("/config.yaml"))[0] if is_url(source) else None
    if in_bucket and not in_bucket.config_file.is_file():
        raise UserError(f"{in_bucket} is not a run: it has no config.yaml.")
    path, is_bare_name = catalog.find_experiment(str(in_bucket.config_file if in_bucket else source), config_dir=folder)
    pairs = list(split_overrides(overrides))
    if primus.is_experiment(path):
        layers, pairs = primus.translate(path, pairs)
    else:
        layers = reader.experiment(path)
    command_line = read_overrides(pairs, folder).then(Layers(user=values or {}))
    # A run's own config means that run, wherever it has been moved.
    if in_bucket and not command_line.user.keys() & {"checkpoint.branch", "checkpoint.load"}:
        layers = layers.then(Layers(user={REMOTE_RUN_DIR: str(in_bucket)}))
    elif not in_bucket and layers.saved_by and RunFolder(layers.saved_by).config_file == path:
        layers = replace(layers, saved=layers.saved | {RUN_DIR: str(layers.saved_by)})
    layers = layers.then(replace(command_line, by_name=is_bare_name))
    if "training.earlier_batches" in layers.user:
        raise UserError("earlier_batches is the record of a branch's past. Give global_batch_size instead.")
    if "optimizer.keeps_token_schedule" in layers.user:
        raise UserError("keeps_token_schedule is the record of a run's past. Leave it out.")

    presets = reader.hardware(layers)
    if "model" in layers.presets:
        presets = presets.then(reader.preset("model", layers.presets["model"]))
    layers = _with_overlay(presets.then(replace(layers, presets={})))
    if not layers.values.get(RUN_DIR):
        run_dir = default_run_dir(path, Resolver(layers.values), command_line.presets.get("model"))
        layers = layers.then(Layers(defaults={RUN_DIR: run_dir}))
    return widened(layers)
