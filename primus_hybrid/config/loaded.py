"""What `load` takes over from a run: its model and tokenizer, and the defaults that leave a trained model as it is."""

from pathlib import Path

from primus_hybrid.config.changes import dotted
from primus_hybrid.config.origin import Origin, Values
from primus_hybrid.config.resolve import Resolver
from primus_hybrid.config.saved import read_run_config
from primus_hybrid.config.schema import BARE_NAMES, Config
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

_PRESET, _TOKENIZER = "model.preset", "data.tokenizer_model"
_ORIGINAL_LENGTH, _STATED_LENGTH = "model.original_max_position_embeddings", "model.max_position_embeddings"
_BIAS_RATE, _CONTEXT = "model.moe_router_bias_update_rate", "checkpoint.loaded_context_length"
_CLIP, _CLIP_THRESHOLD = "optimizer.qk_clip", "optimizer.qk_clip_threshold"
_YARN = dotted("rope_type rotary_scaling_factor")
_SCALINGS = {"yarn": "YaRN", "llama3": "Llama 3's scaling"}
EXTENSION = _YARN | {_ORIGINAL_LENGTH}
"""The settings by which a run extends the context of the model that it loads."""
SET_BY_LOAD = frozenset({_CLIP, _CLIP_THRESHOLD, _CONTEXT})
"""Beside the model and the tokenizer."""


def context_length(config: Config, visited: tuple[Path, ...] = ()) -> int | None:
    """The longest context that any stage has trained these weights for. None if a stage left no record of it."""
    if not config.training.train_iters:  # Imported weights.
        return config.model.max_position_embeddings
    earlier, source = config.checkpoint.loaded_context_length, config.checkpoint.load
    if source and not earlier:
        run = RunFolder.parse(source)[0]
        if run.path in visited or not run.has_own_config():
            return None
        earlier = context_length(read_run_config(run), (*visited, run.path))
        if not earlier:
            return None
    return max(config.training.seq_length, earlier or 0)


def _longer_context(origin: Origin, given: Resolver, source: Config) -> Values:
    """A scaling of RoPE extends the context that the weights already handle."""
    model, scaling, factor = source.model, given["rope_type"], given["rotary_scaling_factor"]
    if scaling not in _SCALINGS or (scaling, factor) == (model.rope_type, model.rotary_scaling_factor):
        return {}
    if model.rope_type not in ("rope", scaling) and not given["allow_model_mismatch"]:
        remedy = "Leave out rope_type" if model.rope_type == "none" else "Keep that type and raise its factor"
        raise UserError(
            f"load={given['load']} was trained with rope_type={model.rope_type}, and {scaling} in its place would "
            f"change its positions at every length. {remedy}, or give allow_model_mismatch=true."
        )
    if _ORIGINAL_LENGTH in origin.claimed:
        length = given[_ORIGINAL_LENGTH]
    elif model.rope_type == scaling:
        length = model.original_max_position_embeddings
    else:
        length = context_length(source)
    if not length:
        raise UserError(
            f"load={given['load']} began from {source.checkpoint.load}, which is gone, so the context that {scaling} "
            "is to extend is not known. Give it as original_max_position_embeddings=N."
        )
    extended = length * factor
    if model.rope_type == scaling == "llama3":  # Its models state less than that product.
        extended = model.max_position_embeddings * factor / model.rotary_scaling_factor
    lengths = {_ORIGINAL_LENGTH: length, _STATED_LENGTH: int(extended)}
    return {name: value for name, value in lengths.items() if name not in origin.claimed}


def _qk_clip(origin: Origin, given: Resolver, source: Config) -> Values:
    """Muon's default clips only as the weights were clipped before. Others may need logits far above the threshold."""
    if _CLIP_THRESHOLD in origin.claimed:
        return {}
    if source.optimizer.clips_logits:
        return {_CLIP_THRESHOLD: source.optimizer.qk_clip_threshold}
    is_on_by_default = given["optimizer"] == "muon" and given["qk_clip"] is None
    return {_CLIP: False} if is_on_by_default else {}


def _has_imported_bias(source: Config) -> bool:
    has_bias = "E" in source.model.pattern.symbols and source.model.moe_router_score_function == "sigmoid"
    return has_bias and not source.training.train_iters


def _model(origin: Origin, given: Resolver, source: Config) -> Values:
    values = {name: value for name, value in source.values().items() if name.startswith("model.")}
    values[BARE_NAMES["hybrid_layer_pattern"]] = source.model.hybrid_layer_pattern.replace("|", "")
    # No shipped preset has YaRN, so a shipped experiment that does is one that extends the loaded run.
    asked_for = origin.stated | (_YARN if origin.experiment and given["rope_type"] == "yarn" else set())
    return {name: value for name, value in values.items() if name not in asked_for - {_PRESET}}


def loaded_values(origin: Origin, given: Values) -> tuple[Values, list[str]]:
    """The settings that `load` takes over, and notes.

    Only the first launch reads the loaded run. A resume reads the run's own config, and a branch its parent's.
    """
    asked = Resolver(given)
    sources = [RunFolder.parse(asked[name])[0] for name in ("branch", "load") if asked[name]]
    folders = [RunFolder(Path(asked["run_dir"])), *sources]
    run = next((run for run in folders if run.config_file.is_file() and run.saved_steps()), None)
    if run is None:
        raise UserError(
            f"load={asked['load']}: there is no run with a checkpoint there. Give a run folder, or RUN@STEP."
        )
    source = read_run_config(run)
    is_first_launch = run is folders[-1]
    values: Values = {}
    notes = []
    if _PRESET not in origin.typed:
        values |= _model(origin, asked, source)
        notes.append(f"The model ({source.model.preset}) is that of {run}.")
    values["model.vocab_size"] = source.model.vocab_size
    values[_CONTEXT] = context_length(source) if is_first_launch else source.checkpoint.loaded_context_length
    values |= _qk_clip(origin, asked, source)
    if _has_imported_bias(source) and _BIAS_RATE not in origin.claimed:
        values[_BIAS_RATE] = 0.0
        notes.append("The imported expert bias stands still. moe_router_bias_update_rate=1e-3 would balance by it.")
    if _TOKENIZER not in origin.typed and run.tokenizer_folder.is_dir():
        values[_TOKENIZER] = source.data.tokenizer_model
        if _TOKENIZER in origin.claimed and (stated := asked[_TOKENIZER]) != values[_TOKENIZER]:
            notes.append(f"The tokenizer is that of {run}, so the file's tokenizer_model, {stated}, is not read.")
    if lengths := _longer_context(origin, Resolver(given | values), source):
        settled = Resolver(given | values | lengths)
        notes.append(
            f"{_SCALINGS[settled['rope_type']]} extends {settled[_ORIGINAL_LENGTH]} positions, and exports will state "
            f"{settled[_STATED_LENGTH]}."
        )
    return values | lengths, notes
