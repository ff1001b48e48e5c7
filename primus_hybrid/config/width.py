"""`width=N`: the sizes of a model that is scaled to another width."""

import math
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction

from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.interpolation import Reference
from primus_hybrid.config.layers import RUN_DIR, WIDTH, Layers, Values, without
from primus_hybrid.config.schema import BARE_NAMES, default_value
from primus_hybrid.errors import UserError

CHANNEL_MULTIPLE = 8
HIDDEN_SIZE = "model.hidden_size"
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


def _nearest_multiple(size: Fraction, unit: int) -> int:
    return unit * max(1, math.floor(size / unit + Fraction(1, 2)))


def _nearest_divisor(size: Fraction, whole: int) -> int:
    """Of two that are equally near, the larger."""
    small = [number for number in range(1, math.isqrt(whole) + 1) if whole % number == 0]
    divisors = small + [whole // number for number in small]
    return min(divisors, key=lambda divisor: (abs(divisor - size), -divisor))


def _scaled_sizes(model: Resolver, width: int, kept: Collection[str]) -> Values:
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


def at_width(values: Values, stated: Collection[str] = ()) -> Values:
    """The values with the model scaled from `hidden_size` to `width`. Doing so again changes nothing.

    The `stated` sizes stay, and so do those that refer to another setting.
    """
    model = Resolver(values)
    width = model["width"]
    if width in (None, model["hidden_size"]):
        return values
    if HIDDEN_SIZE in stated:
        raise _two_widths(width, model["hidden_size"])
    references = {name for name in SIZES if isinstance(values.get(name), Reference)} - {HIDDEN_SIZE}
    kept = [bare for bare, name in BARE_NAMES.items() if name in stated or name in references]
    return values | {BARE_NAMES[name]: size for name, size in _scaled_sizes(model, width, kept).items()}


def _two_widths(width: int, hidden_size: int) -> UserError:
    return UserError(
        f"width={width} and hidden_size={hidden_size} both say how wide the model is. Give width alone to scale the "
        "other sizes too, or width=null to leave them."
    )


def check_saved_width(saved: Values, where: str) -> None:
    """If they differ, one was edited, and the other sizes may belong to either."""
    width, hidden_size = saved.get(WIDTH), saved.get(HIDDEN_SIZE)
    if width and hidden_size and width != hidden_size:
        raise UserError(
            f"{where}: width is {width}, but hidden_size is {hidden_size}. Set width to null there. To scale this "
            "model, give width=N on the command line."
        )


def widened(layers: Layers) -> Layers:
    """The layers with their model at `width`, and with a default run folder that is named after it.

    Each size is replaced in the layer that holds it. It is scaled from its first value, so rounding never adds up.
    """
    values = layers.values | layers.unscaled
    model = Resolver(values)
    if not (model["width"] or layers.unscaled):
        return layers
    stated = set(without(layers.user, set(layers.unscaled)))
    if HIDDEN_SIZE in stated and WIDTH in layers.user and model["width"]:
        raise _two_widths(model["width"], model["hidden_size"])
    unscaled = {name: values.get(name, default_value(name)) for name in SIZES if name not in stated}
    at_new_width = at_width(values | unscaled, stated)
    scaled = {name: at_new_width[name] for name in unscaled}
    if RUN_DIR in layers.defaults:
        unscaled[RUN_DIR] = values[RUN_DIR]
        is_another_width = model["width"] not in (None, model["hidden_size"])
        scaled[RUN_DIR] = f"{values[RUN_DIR]}-width{model['width']}" if is_another_width else values[RUN_DIR]

    def updated(layer: Values) -> Values:
        return {name: scaled.get(name, value) for name, value in layer.items()}

    defaults = layers.defaults | without(scaled, {*layers.saved, *layers.user})
    return replace(layers, defaults=defaults, saved=updated(layers.saved), user=updated(layers.user), unscaled=unscaled)
