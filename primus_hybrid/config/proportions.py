"""The sizes that a model has at another width."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any, Protocol

from primus_hybrid.config.layers import Values
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.schema import BARE_NAMES

CHANNEL_MULTIPLE = 8
_CHANNELS = (
    *("ffn_hidden_size", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"),
    *("q_lora_rank", "kv_lora_rank", "moe_latent_size"),
)
_GROUPS_OF_HEADS = {
    "linear_num_value_heads": "linear_num_key_heads",
    "num_attention_heads": "num_query_groups",
    "mamba_num_heads": "mamba_num_groups",
}
SIZES = tuple(
    BARE_NAMES[name]
    for name in ("hidden_size", "kv_channels", *_CHANNELS, *_GROUPS_OF_HEADS, *_GROUPS_OF_HEADS.values())
)
"""The settings that `width` may change."""


class Settings(Protocol):
    def __getitem__(self, bare_name: str, /) -> Any: ...


def _nearest_multiple(size: Fraction, unit: int) -> int:
    return unit * max(1, math.floor(size / unit + Fraction(1, 2)))


def _nearest_divisor(size: Fraction, whole: int) -> int:
    """Of two that are equally near, the larger."""
    small = [number for number in range(1, math.isqrt(whole) + 1) if whole % number == 0]
    divisors = small + [whole // number for number in small]
    return min(divisors, key=lambda divisor: (abs(divisor - size), -divisor))


def scaled_sizes(model: Settings, width: int, kept: Collection[str]) -> Values:
    """By bare name. The sizes in `kept` stay, and the heads and groups beside them are made to fit."""
    ratio = Fraction(width, model["hidden_size"])
    sizes: Values = {"hidden_size": width}
    for name in _CHANNELS:
        if model[name]:
            sizes[name] = _nearest_multiple(model[name] * ratio, CHANNEL_MULTIPLE)

    heads_by_expansion = Fraction(model["mamba_expand"] * model["hidden_size"], model["mamba_head_dim"])
    for heads_name, groups_name in _GROUPS_OF_HEADS.items():
        heads, groups = model[heads_name], model[groups_name]
        if not (heads and heads_name in kept):
            unit = groups if groups and groups_name in kept else 1
            heads = _nearest_multiple((heads or heads_by_expansion) * ratio, unit)
        sizes[heads_name] = heads
        if groups:
            sizes[groups_name] = _nearest_divisor(groups * ratio, heads)

    # These two follow from the width by default, and are spelt out only if that would change the size of a head.
    symbols = model["hybrid_layer_pattern"]
    expansion_fits = sizes["mamba_num_heads"] == heads_by_expansion * ratio
    if not model["mamba_num_heads"] and (expansion_fits or "M" not in symbols):
        del sizes["mamba_num_heads"]
    if "*" in symbols and not model["kv_channels"] and "num_attention_heads" not in kept:
        channels = model["hidden_size"] // model["num_attention_heads"]
        if channels * sizes["num_attention_heads"] != width:
            sizes["kv_channels"] = channels
    return {name: size for name, size in sizes.items() if name not in kept}


def at_base_width(model: ModelConfig) -> ModelConfig:
    """The model that `lr` is meant for: under muP that of the base width, and else this one."""
    base = model.mup_base_hidden_size
    if base is None or base == model.hidden_size:
        return model
    return model.with_settings(**scaled_sizes(vars(model), base, kept=()))
