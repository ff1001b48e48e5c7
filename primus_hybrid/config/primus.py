"""Experiment files of AMD's Primus, read as they are and translated into our settings."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_hybrid.config import catalog
from primus_hybrid.config import primus_keys as keys
from primus_hybrid.config.files import PRIMUS_VARIABLE, Ancestry, substitute
from primus_hybrid.config.keys import nearest
from primus_hybrid.config.pattern import MAX_LAYERS
from primus_hybrid.config.values import BARE_NAMES, Values, setting_value
from primus_hybrid.errors import UserError

RUN_FOLDER_KEYS = ("workspace", "work_group", "user_name", "exp_name")


@dataclass
class Translation:
    presets: dict[str, str]
    values: Values = field(default_factory=dict)
    overrides: list[tuple[str, str]] = field(default_factory=list)
    """What the command line said in our own terms."""
    notes: list[str] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)


def _merge(base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {name: _merge(base.get(name), value) for name, value in top.items()}
    return top


def _read(path: Path, ancestry: Ancestry, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    document = substitute(ancestry.read(path, children), PRIMUS_VARIABLE, path)
    parents = document.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merge(merged, _read(path.parent / str(parent), ancestry, (*children, path)))
    return _merge(merged, document)


def is_experiment(path: Path, ancestry: Ancestry | None = None, children: tuple[Path, ...] = ()) -> bool:
    ancestry = ancestry or Ancestry()
    document = ancestry.read(path, children)
    if document.keys() & {"modules", *RUN_FOLDER_KEYS}:
        return True
    parents = substitute(document.get("extends") or [], PRIMUS_VARIABLE, path)
    paths = [path.parent / str(parent) for parent in (parents if isinstance(parents, list) else [parents])]
    return any(parent.is_file() and is_experiment(parent, ancestry, (*children, path)) for parent in paths)


def _mapping(value: Any, where: str, known: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise UserError(f"{where} must hold indented `key: value` lines.")
    for name in value or {}:
        if known and name not in known:
            raise UserError(f"{where}: unknown key {name!r}. Did you mean {nearest(str(name), known)}?")
    return {str(name): item for name, item in (value or {}).items()}


def ratio_pattern(layers: int, ratio: float) -> str:
    """Primus's placement of attention blocks, in its symbols."""
    attention = int(layers // 2 * ratio)
    recurrent = layers // 2 - attention
    if attention == 0:
        return "M-" * recurrent
    if ratio <= 0.5:
        return ("*-" + "M-" * (recurrent // attention)) * attention + "M-" * (recurrent % attention)
    return "*-" * (attention - recurrent) + "*-M-" * recurrent


def _stack(flat: dict[str, Any], preset: dict[str, Any], where: str) -> dict[str, Any]:
    """Our pattern and mixer sizes, from `spec`, the layer count, and the ratio or Primus's own pattern."""
    ours = preset["hybrid_layer_pattern"]
    own_mixer = mixer = next((symbol for symbol in ours if symbol in "KGM"), "M")
    settings: dict[str, Any] = {}
    has_mlp = "-" in ours
    if spec := keys.plain(flat.get("spec")):
        name = re.findall(r"\w+|$", str(spec))[-2:][0]
        if name not in keys.SPECS:
            raise UserError(f"{where}: spec {name!r} is not a hybrid stack. Use one of {', '.join(keys.SPECS)}.")
        mixer, expand, has_mlp = keys.SPECS[name]
        if mixer == "M":
            settings["mamba_expand"] = expand
        elif own_mixer == "M":
            settings |= keys.MEGATRON_LINEAR_SIZES
    layers, ratio = keys.plain(flat.get("num_layers")), keys.plain(flat.get("hybrid_attention_ratio"))
    if layers is not None and not (isinstance(layers, float) and layers.is_integer() and 1 <= layers <= MAX_LAYERS):
        raise UserError(
            f"{where}: num_layers must be a whole number from 1 to {MAX_LAYERS}, not {flat['num_layers']!r}."
        )
    if ratio is not None and not (isinstance(ratio, float) and 0 <= ratio <= 1):
        raise UserError(f"{where}: hybrid_attention_ratio must lie from 0 to 1, not {ratio!r}.")
    count = int(layers or len(ours))
    if keys.plain(flat.get("hybrid_override_pattern")):
        pattern = str(flat["hybrid_override_pattern"])
        if layers and count != len(pattern.replace("|", "")):
            raise UserError(
                f"{where}: num_layers is {count}, but hybrid_override_pattern is {pattern}. Make them agree."
            )
    elif has_mlp:
        pattern = ratio_pattern(count, 2 * ours.count("+") / len(ours) if ratio is None else ratio)
    else:
        pattern = "M" * count
    if "*" in pattern and keys.plain(flat.get("multi_latent_attention")) is False:
        raise UserError(
            f"{where}: multi_latent_attention is false, but the stack has attention blocks, which in a Primus file are "
            "MLA. Set hybrid_attention_ratio to 0, or give hybrid_layer_pattern with * for grouped-query attention."
        )
    return settings | {"hybrid_layer_pattern": pattern.replace("M", mixer).replace("*", "+")}


def translate(path: Path, overrides: list[tuple[str, str]]) -> Translation:
    document = _mapping(_read(path, Ancestry()), str(path), (*RUN_FOLDER_KEYS, "env", "platform", "modules"))
    modules = _mapping(document.get("modules"), f"{path}: modules", ("pre_trainer",))
    where = f"{path}: modules.pre_trainer"
    trainer = _mapping(modules.get("pre_trainer"), where, ("framework", "config", "model", "overrides"))
    if trainer.get("framework", "megatron") != "megatron" or not trainer.get("model"):
        raise UserError(f"{where} needs `framework: megatron` and a model, such as hylo_kda_1B_hybrid.yaml.")
    preset = catalog.preset_name("model", dict(overrides).get("model", str(trainer["model"])))
    result = Translation({"model": preset})
    flat = _mapping(trainer.get("overrides"), f"{where}.overrides")
    for name, text in overrides:
        if name in keys.SPECIAL and name != "wandb_project":
            flat[name] = text
        else:
            result.overrides.append((name, text))
    for name in flat:
        if name not in keys.SPECIAL and name not in BARE_NAMES:
            guess = nearest(name, [*keys.SPECIAL, *BARE_NAMES])
            raise UserError(f"{where}.overrides: unknown key {name!r}. Did you mean {guess}?")

    settings = keys.TRAINER_DEFAULTS | {"tokenizer_model": keys.TOKENIZERS.get(preset, keys.LLAMA_TOKENIZER)}
    settings["run_dir"] = str(Path(*(str(document.get(k, v)) for k, v in keys.run_folder_defaults(path).items())))
    settings |= _stack(flat, catalog.preset_values("model", preset), where)
    # Primus writes null for "as Megatron does it", which is what leaving a key out means here.
    settings |= {name: value for name, value in flat.items() if name not in keys.SPECIAL and value is not None}
    settings |= keys.renamed(flat, where)
    result.values = {BARE_NAMES[k]: setting_value(BARE_NAMES[k], v, f"{where}.overrides") for k, v in settings.items()}
    result.exports = {k: str(v) for k, v in _mapping(document.get("env"), f"{path}: env").items()}

    if idle := keys.without_effect(flat) + ["platform"] * ("platform" in document):
        result.notes.append(f"These Primus keys have no effect here: {', '.join(idle)}.")
    if preset in keys.DIFFERENCES:
        result.notes.append(f"{preset} differs from what Primus builds: {keys.DIFFERENCES[preset]}.")
    if "reset_at_documents" not in flat | dict(overrides):
        result.notes.append("State and attention cross documents, as in Primus. reset_at_documents=true isolates them.")
    return result
