"""From a name or file and overrides to a checked `Config`.

Lowest priority first: the schema's defaults, the model and hardware presets, the files that an experiment builds on,
the experiment, the overlay of the GPU, and the command line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from primus_hybrid.config import catalog, primus
from primus_hybrid.config.files import HYDRA_VARIABLE, Ancestry, dump_yaml, substitute
from primus_hybrid.config.finish import editable, finish
from primus_hybrid.config.interpolation import Reference, names_a_setting, value_or_reference
from primus_hybrid.config.origin import PRESET_KEYS, Origin, Provenance, Values
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.pattern import Pattern
from primus_hybrid.config.presets import preset, take_parents
from primus_hybrid.config.resolve import Resolver, default_run_dir
from primus_hybrid.config.saved import config_yaml, is_saved_config, nested, saved_provenance
from primus_hybrid.config.schema import BARE_NAMES, Config, HardwareConfig
from primus_hybrid.config.values import flatten, setting_name
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import detected_profile
from primus_hybrid.run import RunFolder

COMMAND_LINE = "command line"
_MOST_ROWS = "training.max_micro_batch_size"


def _saved_config(document: dict, path: Path) -> Origin:
    if isinstance(model := document.get("model"), dict) and model.get("hybrid_layer_pattern"):
        # First, because an unknown mixer is the cause of any unknown option.
        Pattern.parse(str(model["hybrid_layer_pattern"]))
    origin = saved_provenance(document, str(path)).origin
    if literal := [name.partition(".")[2] for name, value in origin.values.items() if names_a_setting(value)]:
        origin = replace(origin, notes=(f"In a saved config, the ${{...}} of {literal[0]} stays as it is written.",))
    if origin.values.get("checkpoint.load"):
        # It was settled when the config was written, and the loaded run's does not replace it now.
        origin = replace(origin, typed=origin.claimed & {"data.tokenizer_model"})
    return origin


@dataclass
class _Reader:
    config_dir: Path | None
    ancestry: Ancestry = field(default_factory=Ancestry)

    def experiment(self, path: Path, children: tuple[Path, ...] = ()) -> Origin:
        document = substitute(self.ancestry.read(path, children), HYDRA_VARIABLE, path)
        entries, shipped = take_parents(document), catalog.is_shipped(path)
        entries += [{group: document.pop(group)} for group in PRESET_KEYS if isinstance(document.get(group), str)]
        if is_saved_config(document):
            own = _saved_config(document, path)
        else:
            own = Origin(flatten(document, str(path), value_or_reference))
            own = replace(own, experiment=path.stem) if shipped else own.as_stated()
        if own.values.get("hardware.detected"):
            values = {k: v for k, v in own.values.items() if k in own.for_any_hardware or not k.startswith("hardware.")}
            own = replace(own, values=values, stated=own.stated & frozenset(values))
        origin = Origin()
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                origin = origin.then(own)
            elif isinstance(entry, dict):
                chosen = Origin(presets=dict(self._choice(path, *item) for item in entry.items()))
                origin = origin.then(chosen if shipped else chosen.as_stated())
            else:
                parent, _ = catalog.find_experiment(str(entry), path, None if shipped else self.config_dir)
                origin = origin.then(replace(self.experiment(parent, (*children, path)), by_name=False))
        return origin

    def _choice(self, path: Path, written: object, name: object) -> tuple[str, str]:
        group = str(written).removeprefix("override ").lstrip("/")
        if group not in PRESET_KEYS:
            raise UserError(f"{path}: defaults has no group {written!r}. The groups are model and hardware.")
        return group, catalog.preset_name(group, str(name), self.config_dir)

    def overrides(self, pairs: list[tuple[str, str]]) -> Origin:
        values, presets = {}, {}
        for written, text in pairs:
            if written in PRESET_KEYS:
                presets[written] = catalog.preset_name(written, text, self.config_dir)
                continue
            name = setting_name(written, COMMAND_LINE)
            try:
                values[name] = value_or_reference(name, text, COMMAND_LINE)
            except UserError as error:
                raise UserError(f"{error}{' To run one for each value, add -m.' * (',' in text)}") from None
        if "training.earlier_batches" in values:
            raise UserError("earlier_batches is the record of a branch's past. Give global_batch_size instead.")
        return Origin(values, presets).as_typed()


def _overlay(experiment: str, profile: str, said: Origin) -> Origin:
    """The GPU's batch sizes for a shipped experiment. On real data the GPU must not change the maths."""
    path = catalog.EXPERIMENTS / profile.upper() / f"{Path(experiment).name}.yaml"
    if not path.is_file():
        return Origin()
    overlay = _Reader(None).experiment(path).values
    values = {_MOST_ROWS: overlay["training.micro_batch_size"]}
    if Resolver(said.values)["mock_data"]:
        values["training.global_batch_size"] = overlay["training.global_batch_size"]
    # A saved config has its sizes already, unless it was written on a machine without this GPU.
    empty = {_MOST_ROWS} if said.values.get(_MOST_ROWS) is None and _MOST_ROWS in said.spelt_out else set()
    return Origin({name: value for name, value in values.items() if name not in said.stated - empty})


def _folder(config_dir: str | Path | None) -> Path | None:
    if config_dir is not None and not Path(config_dir).expanduser().is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    return None if config_dir is None else Path(config_dir).expanduser()


def read_origin(
    source: str | Path, overrides: Sequence[str] = (), config_dir: str | Path | None = None, extra: Origin | None = None
) -> Origin:
    """`extra` comes after the overrides."""
    reader = _Reader(_folder(config_dir))
    path, bare_name = catalog.find_experiment(str(source), config_dir=reader.config_dir)
    pairs = list(split_overrides(overrides))
    written, pairs = primus.translate(path, pairs) if primus.is_experiment(path) else (reader.experiment(path), pairs)
    if (run := RunFolder(path.parent)).config_file == path and run.checkpoints_folder.is_dir():
        # A run's own config means that run, wherever it has been moved.
        written = replace(written, values=written.values | {"checkpoint.run_dir": str(run)})
    typed = reader.overrides(pairs).then(extra or Origin())
    said = replace(written, by_name=written.by_name or bare_name).then(typed)
    named = said.presets.get("hardware") or said.values.get("hardware.profile")
    profile = catalog.preset_name("hardware", named or detected_profile(), reader.config_dir if named else None)
    base = preset("hardware", profile, reader.config_dir if named else None)
    base = base.then(Origin({"hardware.detected": not named}))
    if said.by_name:
        said = said.then(_overlay(said.experiment, base.values["hardware.profile"], said))
    if "model" in said.presets:
        base = base.then(preset("model", said.presets["model"], reader.config_dir))
    origin = base.then(replace(said, presets={}))
    if not origin.values.get("checkpoint.run_dir"):
        run_dir = default_run_dir(path, Resolver(origin.values), typed.presets.get("model"))
        origin = origin.then(Origin({"checkpoint.run_dir": run_dir}))
    return origin


def config_of(origin: Origin) -> Config:
    return editable(finish(Config(provenance=Provenance(origin, {}, frozenset())), resume=False))


def load_config(source: str | Path, overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """Composes and checks a config. `source` is a shipped experiment's name, one of our files, or one of Primus's.

    `config_dir` holds the user's own experiments, and presets under `model/` and `hardware/`.
    """
    return config_of(read_origin(source, overrides, config_dir))


def load_with_values(source: str | Path, overrides: Sequence[str], values: Values) -> Config:
    """`load_config` with further settings by name, which are taken as they are: no `${...}` in a path is replaced."""
    literal = Origin(flatten(values, "the program's config")).as_typed()
    for written, _ in split_overrides(overrides):
        if BARE_NAMES.get(written, written) in literal.values:
            raise UserError(f"This program decides {written}. Leave that override out.")
    return config_of(read_origin(source, overrides, extra=literal))


def detected_hardware() -> HardwareConfig:
    return Config.of(preset("hardware", detected_profile()).values | {"hardware.detected": True}).hardware


def overlay_yaml(source: str, overrides: Sequence[str], extra: Values, config_dir: Path | None = None) -> str:
    """A file that says what `source` with these overrides says, and then `extra`."""
    path, bare_name = catalog.find_experiment(source, config_dir=config_dir)
    if config_dir or primus.is_experiment(path):
        return config_yaml(config_of(read_origin(source, overrides, config_dir).then(Origin(extra).as_stated())))
    typed = _Reader(None).overrides(list(split_overrides(overrides)))
    base = path.stem if bare_name else str(path.resolve())
    defaults = [base, *({group: name} for group, name in typed.presets.items()), "_self_"]
    written = {name: value.written if isinstance(value, Reference) else value for name, value in typed.values.items()}
    return dump_yaml({"defaults": defaults, **nested(written | extra)})
