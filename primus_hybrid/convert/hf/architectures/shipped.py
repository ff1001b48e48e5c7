"""Our own modeling file, which holds any stack of the built-in layers."""

import dataclasses
from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert import rewrites
from primus_hybrid.convert.abilities import swiglu_limits
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import Architecture, Fields, same
from primus_hybrid.convert.naming import Naming, Table, prefixed
from primus_hybrid.convert.rope import NO_ROPE_FACTOR, rope_parameters
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import KDAShape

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


_NAMING = Naming(
    names.top(),
    names.LAYERS,
    {
        "K": lambda layer: names.sublayer("module.", _kda(layer), "norm"),
        "G": lambda layer: names.sublayer("module.", names.qwen_gdn(layer), "norm"),
        "M": lambda layer: names.sublayer("module.", names.mamba2(layer), "norm"),
        "+": lambda _: names.sublayer("module.", names.MLA, "norm"),
        "*": lambda layer: names.sublayer("module.", names.attention(layer), "norm"),
        "-": lambda _: names.sublayer("module.", names.MLP, "norm"),
        "E": lambda _: names.sublayer("module.", _MOE, "norm"),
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


RECORDS = (
    Architecture(
        REMOTE_CODE,
        ("PrimusHybridConfig", "PrimusHybridForCausalLM"),
        (_NAMING,),
        _FIELDS,
        _read,
        _write,
        rewrites.with_latent_epsilon,
        spellings=("auto_map", "layer_types", "num_hidden_layers", "sliding_window"),
    ),
)
