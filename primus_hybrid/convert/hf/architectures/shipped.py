"""Our own modeling file, which holds any stack of the built-in layers."""

import dataclasses
from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert import rewrites
from primus_hybrid.convert.abilities import swiglu_limits
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import Architecture, Fields, same
from primus_hybrid.convert.naming import Naming, Rule, Table, prefixed
from primus_hybrid.convert.rope import NO_ROPE_FACTOR, rope_parameters
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.convert.weights import Weights
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import KDAShape, MLAShape

_FIELDS = same("vocab_size", "hidden_size", "max_position_embeddings")
_MOE = names.LING_MOE | names.modules("shared_gate", "latent_down_proj", "latent_up_proj")


def _kda(layer: KDAShape) -> Table:
    decay = names.modules("f_proj", "f_a_proj", "f_b_proj") | {"A_log": "A_log", "dt_bias": "dt_bias"}
    return {
        **names.DELTA_MATRICES,
        **names.modules("g_a_proj", "g_b_proj"),
        "g_b_proj.bias" if layer.low_rank else "g_proj.bias": "g_bias",
        "conv1d.weight": names.conv(layer.conv_width, "q_conv", "k_conv", "v_conv"),
        **prefixed("forget_gate.", decay),
    }


def _mla(layer: MLAShape) -> Table:
    if not layer.second_norm:
        return names.MLA
    table = {theirs: ours for theirs, ours in names.MLA.items() if "layernorm" not in theirs}
    for latent in ("q", "kv"):
        table[f"{latent}_a_layernorm.0.weight"] = f"{latent}_a_norm"
        table[f"{latent}_a_layernorm.1.weight"] = f"{latent}_b_norm"
    return table


def _with_norm_biases(table: Table) -> Table:
    """A LayerNorm's bias lies beside its scale."""
    rows = dict(table)
    for theirs, row in table.items():
        ours = row.ours[0] if isinstance(row, Rule) else row
        if ours.endswith("norm"):
            rows[theirs.removesuffix("weight") + "bias"] = f"{ours}_bias"
    return rows


def _sublayer(table: Table) -> Table:
    return _with_norm_biases(names.sublayer("module.", table, "norm"))


_NAMING = Naming(
    _with_norm_biases(names.top() | {"model.embed_positions.weight": "position_embedding"}),
    names.LAYERS,
    {
        "K": lambda layer: _sublayer(_kda(layer)),
        "G": lambda layer: _sublayer(names.qwen_gdn(layer)),
        "M": lambda layer: _sublayer(names.mamba2(layer)),
        "+": lambda layer: _sublayer(_mla(layer)),
        "*": lambda layer: _sublayer(names.attention(layer)),
        "-": lambda _: _sublayer(names.MLP),
        "E": lambda _: _sublayer(_MOE),
    },
    paired=False,
)


def _derived(model: ModelConfig) -> Fields:
    routed, shared = swiglu_limits(model, model.pattern.trunk)
    rope = rope_parameters(model)
    if model.rope_type == "none":  # An import compares this with the folder's, so its spelling is part of the format.
        rope = {"rope_type": "linear", "rope_theta": rope["rope_theta"], "factor": NO_ROPE_FACTOR}
    return {"rope_parameters": rope, "swiglu_limits": routed, "shared_swiglu_limits": shared}


def _read(config: Any, _: Collection[str]) -> Fields:
    if unknown := sorted(set(config.settings) - {field.name for field in dataclasses.fields(ModelConfig)}):
        raise UserError(f"config.json has the setting {unknown[0]}, which this version of primus-hybrid does not know.")
    if config.derived != _derived(ModelConfig(**config.settings)):
        raise UserError("config.json's `derived` does not follow from its `settings`. Change both, or neither.")
    # The modeling file goes by the outer fields, and by transformers' epsilon.
    settings = {name: value for name, value in config.settings.items() if name not in _FIELDS}
    return settings | {"mla_layernorm_epsilon": rewrites.TRANSFORMERS_LATENT_EPSILON}


def _write(model: ModelConfig) -> Fields:
    classes = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
    return {
        "settings": dataclasses.asdict(model),
        "derived": _derived(model),
        "auto_map": {auto: f"modeling_primus_hybrid.PrimusHybrid{own}" for auto, own in classes.items()},
    }


def _rewrite(weights: Weights) -> Weights:
    return rewrites.within_learned_positions(rewrites.with_latent_epsilon(weights))


RECORDS = (
    Architecture(
        REMOTE_CODE,
        ("PrimusHybridConfig", "PrimusHybridForCausalLM"),
        (_NAMING,),
        _FIELDS,
        _read,
        _write,
        _rewrite,
        spellings=("auto_map", "layer_types", "num_hidden_layers", "sliding_window"),
    ),
)
