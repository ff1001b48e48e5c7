"""The config as a run saves it and `--dry-run` prints it: every resolved key, and beside them how they came about."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from primus_hybrid.config.changes import decides_losses, dotted
from primus_hybrid.config.files import MAX_SAVED_BYTES, dump_yaml, read_yaml
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.origin import Origin, Provenance, Values
from primus_hybrid.config.resolve import Resolver
from primus_hybrid.config.schema import BARE_NAMES, SETTINGS, Config
from primus_hybrid.config.values import flatten
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

_RULED_IN_FORMAT_1 = dotted("mock_data train_iters min_lr lr_warmup_iters lr_decay_iters profile_step_end")
_KEPT_FROM_FORMAT_1 = dotted(
    "eval_iters overlap_grad_reduce micro_batch_size max_micro_batch_size tokenizer_model init_method"
)


def nested(values: Values) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, _, setting = name.partition(".")
        if isinstance(value, dict):
            value = {variable: dataclasses.asdict(entry) for variable, entry in value.items()}
        sections.setdefault(section, {})[setting] = list(value) if isinstance(value, list) else value
    return sections


def shareable(config: Config) -> dict[str, dict[str, Any]]:
    """The sections for a report or a dashboard. A variable's value may be a secret, so only its name is there."""
    sections = nested(config.values())
    sections["hardware"]["environment"] = list(config.hardware.environment)
    return sections


def _with_value(name: str, value: Any) -> str:
    """A derived setting is recorded with its value, so that one which is edited afterwards counts as stated."""
    return f"{name.partition('.')[2]}={json.dumps(value)}"


def config_yaml(config: Config) -> str:
    values = config.values()
    sections = nested(values)
    if not config.annotation.source:
        del sections["annotation"]
    origin = config.provenance.origin if config.provenance else Origin()
    sections["origin"] = {
        "experiment": origin.experiment,
        "by_name": origin.by_name,
        "stated": [name.partition(".")[2] for name in values if name in origin.claimed - config.derived],
        "derived": [_with_value(name, value) for name, value in values.items() if name in config.derived],
    }
    if len((text := dump_yaml(sections)).encode()) > MAX_SAVED_BYTES:
        raise UserError(
            f"The config is over {MAX_SAVED_BYTES >> 20} MiB when it is written out. Give fewer data paths."
        )
    return text


def is_saved_config(document: dict[str, Any]) -> bool:
    sections = [document.get("model"), document.get("hardware")]
    whole = all(isinstance(section, dict) for section in sections)
    return "origin" in document or (whole and "preset" in document["model"] and "detected" in document["hardware"])


def _guessed_origin(values: Values) -> tuple[set[str], set[str]]:
    """Format 1 has no record. A value that would be derived counts as derived, and one that matters as a default."""
    derived = set()
    for name in _RULED_IN_FORMAT_1 & values.keys():
        length_is_stated = name == "training.train_iters" and not values.get("training.train_tokens")
        if not length_is_stated and Resolver(values | {name: None}).unchecked(name) == values[name]:
            derived.add(name)
    defaults = {name for name in values if decides_losses(name) or name in _KEPT_FROM_FORMAT_1}
    return set(values) - defaults - derived, derived


def saved_provenance(document: dict[str, Any], where: str) -> Provenance:
    record = document.get("origin")
    values = flatten({name: section for name, section in document.items() if name != "origin"}, where)
    if "model.init_method_std" in values:  # A config from before there were these choices.
        values.setdefault("model.init_method", "primus")
        values.setdefault("parallel.linear_cp_mode", "headwise")
        values.setdefault("training.keep_scan_states", False)
    if record is None:
        record, (claimed, derived) = {}, _guessed_origin(values)
    elif isinstance(record, dict) and all(isinstance(record.get(part, []), list) for part in ("stated", "derived")):
        entries = {str(entry).partition("=")[0]: entry for entry in record.get("derived", [])}
        once_derived = {BARE_NAMES[name]: entry for name, entry in entries.items() if BARE_NAMES.get(name) in values}
        derived = {name for name, entry in once_derived.items() if entry == _with_value(name, values[name])}
        claimed = {BARE_NAMES.get(str(name), "") for name in record.get("stated", [])} | once_derived.keys() - derived
    else:
        raise UserError(
            f"{where}: origin holds the lists `stated` and `derived`, as --dry-run prints. Mend or remove it."
        )
    given = {name: value for name, value in values.items() if name not in derived}
    origin = Origin(
        given,
        stated=frozenset(given),
        spelt_out=frozenset(given.keys() - claimed),
        experiment=str(record.get("experiment") or ""),
        by_name=bool(record.get("by_name")),
    )
    return Provenance(origin, values, frozenset(derived))


def _without_foreign_options(document: dict[str, Any]) -> dict[str, Any]:
    """The options of a mixer that this program has not registered. A report needs none of them."""
    model = document.get("model")
    if isinstance(model, dict) and set(str(model.get("hybrid_layer_pattern"))) - {*KINDS, "|", "/"}:
        return document | {"model": {name: value for name, value in model.items() if f"model.{name}" in SETTINGS}}
    return document


def read_run_config(run: RunFolder | Path, step: int | None = None) -> Config:
    """The config that a run saved, or that under which a step ran. It may be a stranger's, so no variable is read."""
    run = run if isinstance(run, RunFolder) else RunFolder(run)
    path = run.config_file if step is None else run.config_file_of(step)
    if not path.is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml.")
    provenance = saved_provenance(_without_foreign_options(read_yaml(path)), str(path))
    config = Config.of(provenance.resolved)
    derived = provenance.derived
    if "training.eval_samples" not in provenance.resolved:
        vars(config.training)["eval_samples"] = config.training.eval_iters * config.training.global_batch_size
        derived |= {"training.eval_samples"}
    config.provenance = Provenance(provenance.origin, Config.of(config.values()).values(), derived)
    return config
