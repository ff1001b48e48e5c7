"""What `load` takes over from a run: its model and tokenizer, and the defaults that leave a trained model as it is."""

from pathlib import Path

from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.layers import PRESET, Layers, Values, without
from primus_hybrid.config.saved import read_run_config
from primus_hybrid.config.schema import Config, Start, default_value
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

_ORIGINAL_LENGTH, _STATED_LENGTH = "model.original_max_position_embeddings", "model.max_position_embeddings"
_BIAS_RATE, _CONTEXT = "model.moe_router_bias_update_rate", "checkpoint.loaded_context_length"
_CLIP, _CLIP_THRESHOLD = "optimizer.qk_clip", "optimizer.qk_clip_threshold"
_YARN = {"model.rope_type", "model.rotary_scaling_factor"}
SCALINGS = {"yarn": "YaRN", "llama3": "Llama 3's scaling"}
EXTENSION = _YARN | {_ORIGINAL_LENGTH}
"""The settings by which a run extends the context of the model that it loads."""
DECIDED_BY_LOAD = {_ORIGINAL_LENGTH, _STATED_LENGTH, _BIAS_RATE, _CONTEXT, _CLIP, _CLIP_THRESHOLD}
"""The settings that follow from the loaded run, unless the user states them."""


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


def exported_length(config: Config) -> int:
    """The context that an export states. RoPE fails beyond the trained one, so a preset's length gives way to that."""
    model, length = config.model, config.model.max_position_embeddings
    if not config.training.train_iters:
        return length
    if model.rotates and _STATED_LENGTH not in config.stated:
        trained = context_length(config) or length
        if model.rope_type in SCALINGS:
            extended = min(trained, model.original_max_position_embeddings) * model.rotary_scaling_factor
            length = min(length, int(extended))
        else:
            length = trained
    return max(length, config.training.seq_length)


def stated_through_load(values: Values, source: Config) -> frozenset[str]:
    """A context that the user gave to the loaded run is still theirs."""
    return source.stated & {_STATED_LENGTH} if values.get(_STATED_LENGTH) == source[_STATED_LENGTH] else frozenset()


def _longer_context(layers: Layers, given: Resolver, source: Config) -> Values:
    """A scaling of RoPE extends the context that the weights already handle."""
    model, scaling, factor = source.model, given["rope_type"], given["rotary_scaling_factor"]
    if scaling not in SCALINGS or (scaling, factor) == (model.rope_type, model.rotary_scaling_factor):
        return {}
    if model.rope_type not in ("rope", scaling) and not given["allow_model_mismatch"]:
        remedy = "Leave out rope_type" if model.rope_type == "none" else "Keep that type and raise its factor"
        raise UserError(
            f"load={given['load']} was trained with rope_type={model.rope_type}, and {scaling} in its place would "
            f"change its positions at every length. {remedy}, or give allow_model_mismatch=true."
        )
    if _ORIGINAL_LENGTH in layers.stated:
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
    return {_ORIGINAL_LENGTH: length, _STATED_LENGTH: int(extended)}


def _qk_clip(layers: Layers, given: Resolver, source: Config) -> Values:
    """Muon's default clips only as the weights were clipped before. Others may need logits far above the threshold."""
    if _CLIP_THRESHOLD in layers.stated:
        return {}
    if source.optimizer.clips_logits:
        return {_CLIP_THRESHOLD: source.optimizer.qk_clip_threshold}
    is_on_by_default = given["optimizer"] == "muon" and given["qk_clip"] is None
    return {_CLIP: False} if is_on_by_default else {}


def has_imported_bias(source: Config) -> bool:
    has_bias = "E" in source.model.pattern.symbols and source.model.moe_router_score_function == "sigmoid"
    return has_bias and not source.training.train_iters


def _model_and_tokenizer(layers: Layers, start: Start) -> Values:
    source = start.config
    values: Values = {_BIAS_RATE: source[_BIAS_RATE]}
    if PRESET not in layers.user or start.is_primus_step:
        values |= {name: value for name, value in source.values().items() if name.startswith("model.")}
        values["model.hybrid_layer_pattern"] = source.model.hybrid_layer_pattern.replace("|", "")
    if layers.defaults.get("model.rope_type") == "yarn":
        # No shipped preset has YaRN, so a shipped experiment that does is one that extends the loaded run.
        values = without(values, _YARN)
    names_a_tokenizer = start.is_primus_step and source.data.tokenizer_model != default_value("data.tokenizer_model")
    if start.run.tokenizer_folder.is_dir() or names_a_tokenizer:
        values["data.tokenizer_model"] = source.data.tokenizer_model
    return values


def loaded_values(layers: Layers, start: Start) -> Values:
    """The three layers as one, at the first launch of a run that loads another. Later launches resume."""
    source, loaded = start.config, _model_and_tokenizer(layers, start)
    values = layers.defaults | loaded | layers.saved | layers.user
    given = Resolver(values)
    adjusted = _longer_context(layers, given, source) | _qk_clip(layers, given, source)
    if has_imported_bias(source):
        adjusted[_BIAS_RATE] = 0.0
    return values | without(adjusted, layers.stated) | {_CONTEXT: context_length(source)}
