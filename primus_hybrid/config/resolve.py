"""The one way from the layers of values and the earlier run to a whole, checked config."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from primus_hybrid.config import catalog, primus
from primus_hybrid.config.checks import check
from primus_hybrid.config.compose import read_layers, read_overrides
from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.files import dump_yaml
from primus_hybrid.config.inheritance import continued_values, inherited_values
from primus_hybrid.config.interpolation import Reference
from primus_hybrid.config.keys import LAUNCH, Section
from primus_hybrid.config.layers import RUN_DIR, Layers, Values
from primus_hybrid.config.loading import loaded_values, stated_through_load
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.saved import config_yaml, nested
from primus_hybrid.config.schema import (
    BARE_NAMES,
    SECTIONS,
    SETTINGS,
    Config,
    Provenance,
    Start,
    default_value,
    on_change,
)
from primus_hybrid.config.start import find_start
from primus_hybrid.config.values import flatten, setting_name, setting_value
from primus_hybrid.config.width import at_width, widened
from primus_hybrid.errors import UserError

PROGRAM = "the program's config"
_DECIDED_ONCE = {"model.vocab_size", "training.transformer_impl"}
"""A rule gives these their first value, which a saved config then keeps."""


def _frozen(values: Values, provenance: Provenance) -> Config:
    config = Config.of(values)
    config.provenance = replace(provenance, resolved=copy.deepcopy(config.values()))
    for section in SECTIONS:
        getattr(config, section).lock()
    return config


def _run_dir(layers: Layers, given: Values, start: Start | None) -> str:
    """The folder decides what is inherited, so its name cannot depend on that."""
    folder, written = Resolver(layers.values)["run_dir"], layers.values.get(RUN_DIR)
    is_from_another_run = start and (given.get("checkpoint.branch") or given.get("checkpoint.load"))
    if isinstance(written, Reference) and is_from_another_run and Resolver(given)["run_dir"] != folder:
        raise UserError(
            f"run_dir={written.written} names a value that comes from the earlier run. State that value too."
        )
    return folder


def resolve_config(layers: Layers, start: Start | None) -> Config:
    """A frozen config, with every value inherited or derived that the layers leave open."""
    stated = layers.stated
    if not start:
        given = layers.values
    elif start.kind == "load":
        given = loaded_values(layers, start)
        stated |= stated_through_load(given, start.config)
    else:
        given = continued_values(layers, start)
        stated |= start.config.stated & set(inherited_values(layers, start))
    given = at_width(given, layers.user)  # An earlier run may have brought the model, or the width.
    resolver = Resolver(given | {RUN_DIR: _run_dir(layers, given, start)}, start, stated)
    values = {name: resolver[name] for name in SETTINGS}
    config = _frozen(values, Provenance(layers, {}, stated, frozenset(resolver.derived - _DECIDED_ONCE), start))
    check(config)
    return config


def with_values(config: Config, found: Values) -> Config:
    """A frozen copy with what the tokenizer, the planner or the ranks have decided. Nothing is derived again.

    A choice for this launch, such as the micro-batch, counts as derived, so that the next launch makes its own.
    """
    chosen = {name for name, value in found.items() if on_change(name) == LAUNCH and value != config[name]}
    return _frozen(config.values() | found, replace(config.provenance, derived=config.derived | chosen))


def layers_of(config: Config) -> Layers:
    """Those that the config was made from, and on top whatever a program has set since."""
    for name in vars(config).keys() & BARE_NAMES.keys():
        if not isinstance(getattr(config, name), Section):
            raise UserError(f"{PROGRAM}: set config.{BARE_NAMES[name]}, not config.{name}.")
    assigned = {}
    for section_name in SECTIONS:
        section = getattr(config, section_name)
        for setting, value in vars(section).items():
            name = setting_name(f"{section_name}.{setting}", PROGRAM)
            if setting in section.assigned() or value != config.provenance.resolved.get(name, default_value(name)):
                assigned[name] = setting_value(name, value, PROGRAM)
    return widened(config.provenance.layers.then(Layers(user=assigned)))


def finish(config: Config, *, resume: bool = True) -> Config:
    """The config worked out afresh, with what a program has set. With `resume`, as the run in `run_dir` has it."""
    layers = layers_of(config)
    return resolve_config(layers, find_start(layers, resume))


def editable(config: Config) -> Config:
    """A copy on which each setting that is set counts as the user's."""
    return copy.deepcopy(config)


def config_of(layers: Layers) -> Config:
    return editable(resolve_config(layers, find_start(layers, may_resume=False)))


def load_config(source: str | Path, overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """Composes and checks a config. `source` is a shipped experiment's name, one of our files, or one of Primus's.

    `config_dir` holds the user's own experiments, and presets under `model/` and `hardware/`.
    """
    return config_of(read_layers(source, overrides, config_dir))


def load_with_values(source: str | Path, overrides: Sequence[str], values: Values) -> Config:
    """`load_config` with further settings by name, which are taken as they are: no `${...}` in a path is replaced."""
    literal = flatten(values, PROGRAM)
    for written, _ in split_overrides(overrides):
        if BARE_NAMES.get(written, written) in literal:
            raise UserError(f"This program decides {written}. Leave that override out.")
    return config_of(read_layers(source, overrides, values=literal))


def overlay_yaml(source: str, overrides: Sequence[str], extra: Values, config_dir: Path | None = None) -> str:
    """A file that says what `source` with these overrides says, and then `extra`."""
    path, is_bare_name = catalog.find_experiment(source, config_dir=config_dir)
    if config_dir or primus.is_experiment(path):
        return config_yaml(config_of(read_layers(source, overrides, config_dir, extra)))
    command_line = read_overrides(list(split_overrides(overrides)))
    base = path.stem if is_bare_name else str(path.resolve())
    defaults = [base, *({group: name} for group, name in command_line.presets.items()), "_self_"]
    written = {
        name: value.written if isinstance(value, Reference) else value
        for name, value in command_line.user.items()
        if name != "model.preset"
    }
    return dump_yaml({"defaults": defaults, **nested(written | extra)})
