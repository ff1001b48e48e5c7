"""The model settings that only some targets can express, as they take effect in a model. Free of torch."""

from typing import Any

from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes import ModelShape
from primus_hybrid.shapes.attention import AttentionShape
from primus_hybrid.shapes.feed_forward import MoEShape

MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier")
LIMITS = ("moe_swiglu_limits", "moe_shared_swiglu_limits")
BY_LAYER = {"attention_windows": "*"} | dict.fromkeys(LIMITS, "E")
"""Lists with one value for all layers of a symbol, or one for each. 0 is off."""
_NAMES = (
    *(*MULTIPLIERS, *BY_LAYER, "squared_relu", "linear_allow_neg_eigval", "linear_layernorm_epsilon"),
    *("add_qkv_bias", "qk_layernorm", "qk_layernorm_across_heads", "attention_output_gate", "rotary_percent"),
    *("post_norm_attention_blocks", "moe_shared_expert_gate", "moe_latent_size", "moe_router_score_function"),
    *("moe_router_pre_softmax", "moe_router_topk_scaling_factor"),
)
PLAIN: dict[str, Any] = {name: getattr(ModelConfig(), name) for name in _NAMES}
"""A target holds each of these at this value only, unless it says otherwise."""


def options_in_effect(model: ModelConfig, symbols: str) -> dict[str, Any]:
    """Those that these layers read. A value that computes what the plain one does is given as the plain one."""
    layers = ModelShape.from_model(model).all_layers[: len(symbols)]
    is_plain = {name: not any(getattr(model, name)) for name in LIMITS} | {
        "attention_windows": not any(layer.window for layer in layers if isinstance(layer, AttentionShape)),
        "linear_layernorm_epsilon": model.linear_layernorm_epsilon == model.layernorm_epsilon,
        "rotary_percent": model.rope_type == "none",
    }
    idle = unused_options(symbols)
    return {name: PLAIN[name] if is_plain.get(name) else getattr(model, name) for name in PLAIN if name not in idle}


def windows(model: ModelConfig) -> list[int]:
    """For each `*` of the trunk, the tokens that a query sees, or 0 for all."""
    return [layer.window for layer in ModelShape.from_model(model).layers if isinstance(layer, AttentionShape)]


def swiglu_limits(model: ModelConfig, symbols: str) -> tuple[list[float], list[float]]:
    """The limits of the routed and of the shared experts, one for each sublayer that is among `symbols`."""
    layers = zip(model.pattern.symbols, ModelShape.from_model(model).all_layers, strict=True)
    moe = [layer if isinstance(layer, MoEShape) else None for symbol, layer in layers if symbol in symbols]
    routed = [float(layer.limit or 0) if layer else 0.0 for layer in moe]
    return routed, [float(layer.shared.limit or 0) if layer and layer.shared else 0.0 for layer in moe]
