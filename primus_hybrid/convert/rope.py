"""Our RoPE settings as transformers' `rope_parameters`, and back."""

import math
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.errors import UserError

# Positions divided by this turn no channel at all, which is how a class that always applies RoPE runs without it.
NO_ROPE_FACTOR = 1e30
_NO_ROPE = {
    "rope_type": "llama3",
    "factor": NO_ROPE_FACTOR,
    "original_max_position_embeddings": 1,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
"""Llama 3's scaling divides every channel whose wavelength is over that one position.

Linear scaling would do the same, but servers multiply the context by its factor.
"""
_LLAMA3 = ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_YARN = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
ROPE_KEYS = ("rope_type", "type", "rope_theta", "factor", "attention_factor", "truncate", *_LLAMA3, *_YARN)
"""The keys of `rope_parameters` that are read, besides `partial_rotary_factor`."""


def yarn_magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(factor)


def rope_parameters(model: ModelConfig) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(model.rotary_base)}
    if model.rope_type == "none":
        return rope | _NO_ROPE
    if model.rope_type == "rope":
        return rope
    factor = float(model.rotary_scaling_factor)
    rope |= {"rope_type": model.rope_type, "factor": factor}
    if model.rope_type == "llama3":
        return rope | {name: getattr(model, name) for name in _LLAMA3}
    return rope | {
        "original_max_position_embeddings": model.original_max_position_embeddings,
        **{name: float(getattr(model, name)) for name in _YARN},
        # Left to itself, transformers ignores mscale when mscale_all_dim is 0.
        "attention_factor": yarn_magnitude(factor, model.mscale) / yarn_magnitude(factor, model.mscale_all_dim),
    }


def older_rope_fields(parameters: dict[str, Any]) -> dict[str, Any]:
    """The top-level keys that transformers 4 and some of SGLang's configs read in place of `rope_parameters`."""
    fields = {name: parameters[name] for name in _TOP_LEVEL if parameters.get(name) is not None}
    scaling = {name: value for name, value in parameters.items() if name not in _TOP_LEVEL}
    return fields if scaling["rope_type"] == "default" else fields | {"rope_scaling": scaling}


def rope_settings(config: Any, partial: bool = False) -> dict[str, Any]:
    """`partial` says whether the class can rotate a part of a head. The others rotate all of it under plain RoPE."""
    rope = config.rope_parameters
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1.0)
    settings = {"rotary_base": rope["rope_theta"]} | ({"rotary_percent": share} if partial else {})
    if kind == "default":
        return settings
    if share != 1 and not partial:
        raise UserError(f"config.json has partial_rotary_factor={share} with {kind}, which transformers cannot run.")
    if kind in ("linear", "llama3") and rope["factor"] >= NO_ROPE_FACTOR:
        return settings | {"rope_type": "none"}
    if kind == "llama3":
        scaling = {"rope_type": kind, "rotary_scaling_factor": rope["factor"]}
        return settings | scaling | {name: rope[name] for name in _LLAMA3}
    if kind == "yarn" and rope.get("truncate", True) and (yarn := _yarn_settings(rope, config.max_position_embeddings)):
        return settings | yarn
    raise UserError(
        f"config.json has rope_parameters={rope}. Only plain RoPE and YaRN, and Llama 3's scaling, can be imported."
    )


def _yarn_settings(rope: dict[str, Any], length: int) -> dict[str, Any] | None:
    """None if it scales the attention and extends nothing."""
    factor = max(rope.get("factor") or length / rope["original_max_position_embeddings"], 1e-9)
    mscale, all_dim = rope.get("mscale"), rope.get("mscale_all_dim") or 0
    implied = yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dim) if mscale and all_dim else None
    magnitude = rope.get("attention_factor") or implied or yarn_magnitude(factor, 1)
    if factor == 1 and magnitude != 1:
        return None
    mscale = (magnitude * yarn_magnitude(factor, all_dim) - 1) / (0.1 * math.log(factor)) if factor > 1 else 1.0
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": factor,
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "mscale": round(mscale, 9),
        "mscale_all_dim": all_dim,
    }
