"""The config of a transformers or FLA folder as our model settings."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.hf.configs import FIELDS, NO_ROPE_FACTOR, yarn_magnitude
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.errors import UserError

FLA_TYPES = {"kda": "K", "gated_deltanet": "G"}

# Options of theirs that we have no counterpart for, and the values at which they make no difference.
_FIXED: dict[str, tuple] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_activation": ("silu", "swish"),
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias", "allow_neg_eigval"], (False,)),
    **dict.fromkeys(["use_conv_bias", "mamba_conv_bias", "norm_topk_prob", "use_short_conv", "use_gate"], (True,)),
    **dict.fromkeys(["attn", "attnres_block_size", "quantization_config"], (None,)),
    "time_step_limit": (None, (0, math.inf), [0, math.inf]),
}


def _require(config: Any, field: str, allowed: tuple) -> None:
    value = getattr(config, field, allowed[0])
    if value not in allowed:
        raise UserError(f"config.json has {field}={value!r}. Only models with {field}={allowed[0]!r} can be imported.")


def model_settings(config: Any, tensor_names: Collection[str]) -> ModelConfig:
    """The model as it is stored: padding and layers of zeros included."""
    for field, allowed in _FIXED.items():
        _require(config, field, allowed)
    if config.model_type == REMOTE_CODE:
        known = {field.name for field in dataclasses.fields(ModelConfig)}
        return ModelConfig(**{name: value for name, value in config.settings.items() if name in known})
    if config.model_type in FLA_TYPES:
        settings = _fla_settings(config)
    else:
        settings = {ours: getattr(config, theirs) for theirs, ours in FIELDS[config.model_type].items()}
        settings |= _particular_settings(config, tensor_names)
    # Kimi's and Ling's classes take the flag but do not tie.
    tied = getattr(config, "tie_word_embeddings", False) and config.model_type not in ("kimi_linear", "bailing_hybrid")
    return ModelConfig(preset=config.model_type, untie_embeddings_and_output_weights=not tied, **settings)


def _pattern(config: Any, recurrent: str, attention: str) -> str:
    mixers = [attention if kind in ("full_attention", "attention") else recurrent for kind in config.layer_types]
    feed_forwards = getattr(config, "mlp_layer_types", None) or ["dense"] * len(mixers)
    return "".join(mixer + ("-" if kind == "dense" else "E") for mixer, kind in zip(mixers, feed_forwards, strict=True))


def _particular_settings(config: Any, tensor_names: Collection[str]) -> dict[str, Any]:
    if config.model_type == "mamba2":
        return {"hybrid_layer_pattern": "M" * config.num_hidden_layers}
    if config.model_type in ("kimi_linear", "bailing_hybrid"):
        return _kda_settings(config, tensor_names)
    heads = {"num_query_groups": config.num_key_value_heads, "kv_channels": getattr(config, "head_dim", None)}
    if config.model_type == "qwen3_5_text":
        return heads | {"hybrid_layer_pattern": _pattern(config, "G", "*")}
    if config.model_type == "llama":
        return heads | _rope_settings(config) | {"hybrid_layer_pattern": "*-" * config.num_hidden_layers}
    _require(config, "num_local_experts", (0,))
    rope = _rope_settings(config) if config.position_embedding_type == "rope" else {"rope_type": "none"}
    return heads | rope | {"hybrid_layer_pattern": _pattern(config, "M", "*")}


def _kda_settings(config: Any, tensor_names: Collection[str]) -> dict[str, Any]:
    pattern = _pattern(config, "K", "+")
    settings = {
        "hybrid_layer_pattern": pattern,
        "linear_num_key_heads": config.linear_num_heads,
        "linear_key_head_dim": config.linear_head_dim,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size or None,
    }
    if config.model_type == "kimi_linear":
        return settings | {"rope_type": "none"}
    # transformers announces MTP blocks in the config even when it saves none.
    depth = sum(name.endswith(".eh_proj.weight") for name in tensor_names)

    def limits(by_block: list[float]) -> list[float]:
        kept = [float(limit) for limit, symbol in zip(by_block, pattern[1::2], strict=True) if symbol == "E"]
        return kept + kept[-1:] * depth if any(kept) else []

    return settings | {
        **_rope_settings(config),
        "hybrid_layer_pattern": pattern + "/+E" * depth,
        "kda_two_stage_gates": False,
        "mla_output_gate": True,
        "moe_swiglu_limits": limits(config.swiglu_limits),
        "moe_shared_swiglu_limits": limits(config.swiglu_limits_shared),
    }


def _rope_settings(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    kind, factor = rope["rope_type"], rope.get("factor") or 1
    base = {"rotary_base": float(rope["rope_theta"])}
    if kind == "default":
        return base
    if kind == "linear" and factor >= NO_ROPE_FACTOR:
        return base | {"rope_type": "none"}
    if kind != "yarn" or not rope.get("truncate", True):
        raise UserError(f"config.json has rope_parameters={rope}. Only plain RoPE and YaRN can be imported.")
    mscale, all_dim = rope.get("mscale"), rope.get("mscale_all_dim") or 0
    implied = yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dim) if mscale and all_dim else None
    magnitude = rope.get("attention_factor") or implied or yarn_magnitude(factor, 1)
    mscale = (magnitude * yarn_magnitude(factor, all_dim) - 1) / (0.1 * math.log(factor)) if factor > 1 else 1.0
    return base | {
        "rope_type": "yarn",
        "rotary_scaling_factor": float(factor),
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
        "beta_fast": float(rope.get("beta_fast") or 32),
        "beta_slow": float(rope.get("beta_slow") or 1),
        "mscale": round(mscale, 9),
        "mscale_all_dim": float(all_dim),
    }


def _fla_settings(config: Any) -> dict[str, Any]:
    symbol = FLA_TYPES[config.model_type]
    lower_bound = getattr(config, "lower_bound", None)
    # Without a stated width, FLA takes two thirds of hidden_ratio x hidden_size, up to a multiple of 256.
    width = config.intermediate_size or -(-int(config.hidden_size * (config.hidden_ratio or 4) * 2 / 3) // 256) * 256
    return {
        "hybrid_layer_pattern": f"{symbol}-" * config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": width,
        "layernorm_epsilon": config.norm_eps,
        "linear_num_key_heads": config.num_heads,
        "linear_num_value_heads": getattr(config, "num_v_heads", None) or config.num_heads,
        "linear_key_head_dim": config.head_dim,
        "linear_value_head_dim": int(config.head_dim * config.expand_v),
        "linear_conv_kernel_dim": config.conv_size,
        "kda_gate_bias": symbol == "K",
        **({} if lower_bound is None else {"kda_safe_gate": True, "kda_lower_bound": float(lower_bound)}),
    }
