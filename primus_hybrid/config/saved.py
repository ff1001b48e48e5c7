"""The config as a run saves it and `--dry-run` prints it: every resolved key, and beside them how they came about."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from primus_hybrid.config.files import MAX_SAVED_BYTES, dump_yaml, read_yaml
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.layers import Layers, Values, without
from primus_hybrid.config.schema import BARE_NAMES, BY_THE_RULE, SETTINGS, Config, Provenance, Start, bare_name
from primus_hybrid.config.values import flatten
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.migrate import current_config, derived_entry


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


def config_yaml(config: Config) -> str:
    values = config.values()
    sections = nested(values)
    if not config.annotation.source:
        del sections["annotation"]
    layers = config.provenance.layers
    sections["origin"] = {
        "experiment": layers.experiment,
        "by_name": layers.by_name,
        "stated": [bare_name(name) for name in values if name in config.stated - config.derived],
        "derived": [derived_entry(bare_name(name), value) for name, value in values.items() if name in config.derived],
    }
    text = dump_yaml(sections)
    if len(text.encode()) > MAX_SAVED_BYTES:
        raise UserError(
            f"The config is over {MAX_SAVED_BYTES >> 20} MiB when it is written out. Give fewer data paths."
        )
    return text


def is_saved_config(document: dict[str, Any]) -> bool:
    sections = [document.get("model"), document.get("hardware")]
    whole = all(isinstance(section, dict) for section in sections)
    return "origin" in document or (whole and "preset" in document["model"] and "detected" in document["hardware"])


def saved_provenance(document: dict[str, Any], where: str) -> Provenance:
    """A derived value is recorded with its name, so that one which is edited afterwards counts as stated."""
    values = flatten(without(document, {"origin"}), where)
    record = document.get("origin")
    if record is not None and not (
        isinstance(record, dict) and all(isinstance(record.get(part, []), list) for part in ("stated", "derived"))
    ):
        raise UserError(
            f"{where}: origin holds the lists `stated` and `derived`, as --dry-run prints. Mend or remove it."
        )
    values, record = current_config(values, record)
    stated = {BARE_NAMES.get(str(name), "") for name in record.get("stated", [])}
    derived = set()
    for entry in record.get("derived", []):
        name = BARE_NAMES.get(str(entry).partition("=")[0], "")
        if name in values and entry == derived_entry(bare_name(name), values[name]):
            derived.add(name)
        else:
            stated.add(name)
    saved = without(values, derived) | {name: "auto" for name in BY_THE_RULE if name in derived}
    layers = Layers(
        saved=saved,
        stated_in_saved=frozenset(stated & set(saved)),
        experiment=record.get("experiment", ""),
        by_name=bool(record.get("by_name")),
    )
    return Provenance(layers, values, layers.stated, frozenset(derived))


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
    config.provenance = dataclasses.replace(provenance, resolved=copy.deepcopy(config.values()))
    return config


def trained_config(start: Start) -> Config:
    """The config under which a saved step ran. Its manifest knows better than `config.yaml`, which anyone may edit."""
    if start.reads_primus_files:
        return start.config
    saved = read_run_config(start.run, start.step)
    trained = Config.of(saved.values() | (start.manifest.settings if start.manifest else {}))
    trained.provenance = saved.provenance
    return trained
