"""Experiment files of AMD's Primus, read as they are and translated into our settings."""

import re
from pathlib import Path
from typing import Any

from primus_hybrid import log
from primus_hybrid.config import catalog
from primus_hybrid.config import primus_keys as keys
from primus_hybrid.config.files import PRIMUS_VARIABLE, Ancestry, as_hydra_variables, substitute
from primus_hybrid.config.keys import nearest
from primus_hybrid.config.layers import Layers, chosen_preset
from primus_hybrid.config.pattern import MAX_LAYERS
from primus_hybrid.config.primus_start import is_ours, start_of
from primus_hybrid.config.schema import BARE_NAMES
from primus_hybrid.config.unknown import advice
from primus_hybrid.config.values import setting_value
from primus_hybrid.errors import UserError

RUN_FOLDER_KEYS = ("workspace", "work_group", "user_name", "exp_name")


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


def _data_path(flat: dict[str, Any], typed: dict[str, str], where: str) -> None:
    """In a file, `data_path` is the corpus. On Primus's command line it is a folder for caches."""
    corpus = flat.pop("data_path", None)
    if corpus is not None:
        if flat.get("train_data_path") is not None:
            raise UserError(f"{where}: data_path and train_data_path both name the training data. Remove one.")
        flat["train_data_path"] = corpus
    if "data_path" not in typed:
        return
    named = flat.get("train_data_path") or typed.keys() & {"train_data_path", "data.train_data_path", "mock_data"}
    if not named:
        raise UserError(
            f"--data_path {typed['data_path']} may mean Primus's folder for caches or the corpus, and the file names "
            "no data. Give the corpus as train_data_path=..., or mock_data=true for synthetic tokens."
        )
    log.note("--data_path is Primus's folder for caches, and has no effect here. data_cache_path moves ours.")


def _named_by_mixer(preset: str, pattern: str) -> str:
    """Older files take the Mamba2 hybrid's model for every mixer, and choose theirs by `spec`."""
    mixers = {"K": "kda", "G": "gdn"}
    named = (preset.replace("hylo_llama_mamba", f"hylo_llama_{mixers[it]}") for it in mixers if it in pattern)
    return next((name for name in named if name in catalog.preset_names("model")), preset)


def _is_in_primus_terms(name: str, text: str) -> bool:
    """Of an override. A `load` that is empty or refers to another setting is ours to refuse or to resolve."""
    if name == "load":
        return bool(text) and "${" not in text
    return keys.is_special(name) and name != "wandb_project"


def _note_differences(flat: dict[str, Any], overrides: list[tuple[str, str]], has_platform: bool) -> None:
    unused = [*keys.without_effect(flat), *(["platform"] if has_platform else [])]
    if unused:
        log.note(f"These Primus keys have no effect here: {', '.join(unused)}.")
    given = flat | {name.rpartition(".")[2]: text for name, text in overrides}
    if str(given.get("optimizer")).lower() == "muon":
        log.note("Unlike Megatron's, Muon here has Nesterov momentum, QK-clip and a default scale of 0.2.")
    if keys.plain(given.get("use_mup")):
        log.note("Unlike Megatron's, muP here also scales the weight decay and Muon, and leaves attention's scores.")
    if "reset_at_documents" not in given:
        log.note("State and attention cross documents, as in Primus. reset_at_documents=true isolates them.")


def translate(path: Path, overrides: list[tuple[str, str]]) -> tuple[Layers, list[tuple[str, str]]]:
    """What the file says, and those of the overrides that are in our own terms."""
    document = _mapping(_read(path, Ancestry()), str(path), (*RUN_FOLDER_KEYS, "env", "platform", "modules"))
    modules = _mapping(document.get("modules"), f"{path}: modules", ("pre_trainer",))
    where = f"{path}: modules.pre_trainer"
    trainer = _mapping(modules.get("pre_trainer"), where, ("framework", "config", "model", "overrides"))
    if trainer.get("framework", "megatron") != "megatron" or not trainer.get("model"):
        raise UserError(f"{where} needs `framework: megatron` and a model, such as hylo_kda_1B_hybrid.yaml.")
    preset = catalog.preset_name("model", dict(overrides).get("model", str(trainer["model"])))
    flat, where = _mapping(trainer.get("overrides"), f"{where}.overrides"), f"{where}.overrides"
    _data_path(flat, dict(overrides), where)
    ours = []
    for name, text in overrides:
        if _is_in_primus_terms(name, text):
            flat[name] = text
        elif name != "data_path":
            ours.append((name, text))
    for name in [name for name in flat if not keys.is_special(name) and name not in BARE_NAMES]:
        raise UserError(f"{where}: unknown key {name!r}. {advice(name, [*keys.SPECIAL, *BARE_NAMES])}")

    stack = _stack(flat, catalog.preset_values("model", preset), where)
    preset = _named_by_mixer(preset, stack["hybrid_layer_pattern"])
    run_dir = str(Path(*(str(document.get(k, v)) for k, v in keys.run_folder_defaults(path).items())))
    start = start_of(flat, run_dir, dict(overrides))
    # A start in Primus's checkpoints is a default, so that it says nothing any more once the run has saved here.
    flat["load"] = start.pop("load") if "load" in start and is_ours(start["load"]) else None
    defaults = keys.TRAINER_DEFAULTS | {"tokenizer_model": keys.TOKENIZERS.get(preset, keys.LLAMA_TOKENIZER)} | start
    # What merely repeats the preset is not the user's wish, and gives way to a checkpoint's model.
    of_preset = catalog.preset_values("model", preset)
    settings = {"run_dir": run_dir} | {name: value for name, value in stack.items() if value != of_preset.get(name)}
    # Primus writes null for "as Megatron does it", which is what leaving a key out means here.
    settings |= {name: value for name, value in flat.items() if not keys.is_special(name) and value is not None}
    settings |= keys.renamed(flat, where, of_preset)
    if "branch" in start and keys.plain(settings.get("no_load_optim")):
        del settings["no_load_optim"]
        log.note("finetune and no_load_optim are for another run's weights. This run goes on with its optimizer.")

    _note_differences(flat, overrides, has_platform="platform" in document)
    if preset in keys.DIFFERENCES and not start:
        log.note(f"{preset} differs from what Primus builds: {keys.DIFFERENCES[preset]}.")
    silent, said = (
        {BARE_NAMES[name]: setting_value(BARE_NAMES[name], value, where) for name, value in part.items()}
        for part in (defaults, settings)
    )
    variables = _mapping(document.get("env"), f"{path}: env")
    exports = {name: as_hydra_variables(str(value)) for name, value in variables.items()}
    layers = Layers(defaults=silent, exports=exports).then(chosen_preset("model", preset, by_user=True))
    return layers.then(Layers(user=said)), ours
