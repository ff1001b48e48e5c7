"""What each transformers class and each llama.cpp architecture can compute. Free of torch."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
    *("moe_router_pre_softmax", "moe_router_topk_scaling_factor", "normalization", "num_learned_positions"),
    *("mla_second_latent_norm", "mamba_pre_norm", "mamba_layernorm_epsilon", "linear_normalization"),
)
PLAIN: dict[str, Any] = {name: getattr(ModelConfig(), name) for name in _NAMES}
"""A target holds each of these at this value only, unless it says otherwise."""


def options_in_effect(model: ModelConfig, symbols: str) -> dict[str, Any]:
    """Those that these layers read. A value that computes what the plain one does is given as the plain one."""
    layers = ModelShape.from_model(model).all_layers[: len(symbols)]
    is_plain = {name: not any(getattr(model, name)) for name in LIMITS} | {
        "attention_windows": not any(layer.window for layer in layers if isinstance(layer, AttentionShape)),
        "linear_layernorm_epsilon": model.linear_layernorm_epsilon == model.layernorm_epsilon,
        "linear_normalization": model.linear_normalization == model.normalization,
        "mamba_layernorm_epsilon": model.mamba_layernorm_epsilon == model.layernorm_epsilon,
        "rotary_percent": model.rope_type == "none",
    }
    unused = unused_options(symbols)
    return {name: PLAIN[name] if is_plain.get(name) else getattr(model, name) for name in PLAIN if name not in unused}


def windows(model: ModelConfig) -> list[int]:
    """For each `*` of the trunk, the tokens that a query sees, or 0 for all."""
    return [layer.window for layer in ModelShape.from_model(model).layers if isinstance(layer, AttentionShape)]


def swiglu_limits(model: ModelConfig, symbols: str) -> tuple[list[float], list[float]]:
    """The limits of the routed and of the shared experts, one for each sublayer that is among `symbols`."""
    layers = zip(model.pattern.symbols, ModelShape.from_model(model).all_layers, strict=True)
    moe = [layer if isinstance(layer, MoEShape) else None for symbol, layer in layers if symbol in symbols]
    routed = [float(layer.limit or 0) if layer else 0.0 for layer in moe]
    return routed, [float(layer.shared.limit or 0) if layer and layer.shared else 0.0 for layer in moe]


FEED_FORWARD = frozenset("-E")
OLMO_LINEAR_EPSILON = 1e-5

Slot = tuple[str, int | None]
"""A sublayer's symbol and its index in the source model, or None for a sublayer of zeros."""
Check = Callable[[ModelConfig], list[str]]
"""Gives a sentence for each obstacle, with the setting that lifts it."""


@dataclass(frozen=True)
class Target:
    name: str
    mixers: tuple[str, ...]
    """Each set of mixers that it runs."""
    feed_forwards: tuple[str, ...] = ("-",)
    """Each set of feed-forward layers that it runs. A model may have fewer."""
    free: tuple[str, ...] = ()
    """The options that it has a setting for."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The options that it holds at another value than the plain one."""
    checks: tuple[Check, ...] = ()

    def has_mixers(self, model: ModelConfig) -> bool:
        return set(model.pattern.trunk) - FEED_FORWARD in map(set, self.mixers)

    def unmet(self, model: ModelConfig, symbols: str) -> dict[str, Any]:
        """The options of these layers that would have to change, with the value that each needs."""
        needed, found = PLAIN | dict(self.fixed), options_in_effect(model, symbols)
        return {name: needed[name] for name in found if name not in self.free and found[name] != needed[name]}

    def obstacles(self, model: ModelConfig) -> list[str]:
        trunk, obstacles = model.pattern.trunk, []
        if not any(set(trunk) & FEED_FORWARD <= set(kinds) for kinds in self.feed_forwards):
            kinds = " or only ".join(self.feed_forwards)
            obstacles.append(
                f"The architecture {self.name} has only {kinds} beside its mixers: change hybrid_layer_pattern."
            )
        for name, value in self.unmet(model, trunk).items():
            spelt = json.dumps(value).strip('"')
            obstacles.append(f"The architecture {self.name} needs {name}={spelt}.")
        return obstacles + [obstacle for check in self.checks for obstacle in check(model)]


def _needs(holds: Callable[[ModelConfig], bool], sentence: str) -> Check:
    return lambda model: [] if holds(model) else [sentence]


def paired_slots(trunk: str, feed_forward: str = "-") -> list[Slot]:
    """The sublayers as (mixer, feed-forward) blocks, with zeros where a block lacks one of the two."""
    mixer = next((symbol for symbol in trunk if symbol not in FEED_FORWARD), "*")
    slots: list[Slot] = []
    for index, symbol in enumerate(trunk):
        if (symbol in FEED_FORWARD) != (len(slots) % 2 == 1):
            slots.append((mixer if symbol in FEED_FORWARD else feed_forward, None))
        slots.append((symbol, index))
    return slots + [(feed_forward, None)] * (len(slots) % 2)


def _kda_obstacles(model: ModelConfig) -> list[str]:
    trunk = model.pattern.trunk
    obstacles = []
    features = _beyond_kimi(model)
    if "+" in trunk and model.q_lora_rank is not None:
        features.append("a query rank")
    if features and not model.kda_safe_gate:
        obstacles.append(
            f"llama.cpp runs KDA with {' and '.join(features)} only under the bounded decay: set kda_safe_gate=true."
        )
    if "+" in trunk and model.num_attention_heads != model.linear_num_value_heads:
        obstacles.append(
            f"llama.cpp has one head count for KDA and MLA: set num_attention_heads={model.linear_num_value_heads}."
        )
    if "E-" in "".join(symbol for symbol, _ in paired_slots(trunk)[1::2]):
        obstacles.append("llama.cpp needs an E after every mixer from the first E on: change hybrid_layer_pattern.")
    return obstacles


def _beyond_kimi(model: ModelConfig) -> list[str]:
    """The model's features that Ling has and Kimi Linear lacks."""
    trunk = model.pattern.trunk
    features = {
        "the bounded decay": model.kda_safe_gate,
        "full-rank gates": not model.kda_two_stage_gates,
        "RoPE in MLA": "+" in trunk and model.rope_type != "none",
        "a gate on MLA": "+" in trunk and model.mla_output_gate,
        "SwiGLU limits": "E" in trunk and any(model.moe_swiglu_limits + model.moe_shared_swiglu_limits),
    }
    return [name for name, present in features.items() if present]


def ranks_groups_by_best_two(model: ModelConfig) -> bool:
    """Whether Megatron's ranking of expert groups picks what that of transformers and llama.cpp picks."""
    used = model.moe_router_group_topk
    return used == model.moe_router_num_groups or model.moe_router_topk // used == 2


def _shared_in_whole_experts(model: ModelConfig) -> list[str]:
    shared, width = model.moe_shared_expert_intermediate_size, model.moe_ffn_hidden_size
    if "E" not in model.pattern.trunk or (shared and not shared % width):
        return []
    return [f"The shared expert must be a whole number of experts: set moe_shared_expert_intermediate_size={width}."]


def _best_two(model: ModelConfig) -> list[str]:
    if "E" not in model.pattern.trunk or ranks_groups_by_best_two(model):
        return []
    return [f"Groups must be ranked by their best two experts: set moe_router_topk={2 * model.moe_router_group_topk}."]


def _is_olmo(model: ModelConfig) -> bool:
    """A layer of zeros would move the place of a norm, so the blocks must be whole already."""
    epsilon = model.linear_layernorm_epsilon or model.layernorm_epsilon
    return epsilon == OLMO_LINEAR_EPSILON and len(paired_slots(model.pattern.trunk)) == len(model.pattern.trunk)


_KDA = (
    _shared_in_whole_experts,
    _best_two,
    _needs(lambda m: not m.kda_gate_bias, "llama.cpp's KDA has no bias on the output gate: set kda_gate_bias=false."),
)
_NEMOTRON = (
    _best_two,
    _needs(lambda m: not m.rotates, "Nemotron-H's attention has no positions: set rope_type=none."),
    _needs(
        lambda m: "E" not in m.pattern.trunk or bool(m.moe_shared_expert_intermediate_size),
        "Nemotron-H has a shared expert: give moe_shared_expert_intermediate_size.",
    ),
)
_WHOLE_EXPAND = _needs(
    lambda m: "M" not in m.pattern.trunk or not m.mamba_width % m.hidden_size,
    "Mamba2's width must be a multiple of hidden_size: set mamba_num_heads=null.",
)
_ONE_WINDOW = _needs(lambda m: len(set(windows(m)) - {0}) < 2, "attention_windows must have one size besides 0.")
_SCALED = "moe_router_topk_scaling_factor"
_SOFTMAX = {"moe_router_score_function": "softmax"}
_QWEN = {"qk_layernorm": True, "attention_output_gate": True, "moe_shared_expert_gate": True, **_SOFTMAX}
_OLMO = dict.fromkeys(("post_norm_attention_blocks", "qk_layernorm", "qk_layernorm_across_heads"), True)
_WITH_KDA, _WITH_GDN, _WITH_MAMBA = ("K", "K+"), ("G", "G*", "*"), ("M", "M*", "*")

HF_TARGETS = (
    Target(
        "kimi_linear",
        _WITH_KDA,
        ("-E",),
        (_SCALED,),
        checks=(*_KDA, _needs(lambda m: not _beyond_kimi(m), "Kimi Linear lacks what Ling added.")),
    ),
    Target("bailing_hybrid", _WITH_KDA, ("-E",), (_SCALED, *LIMITS), checks=_KDA),
    Target(
        "llama",
        ("*",),
        checks=(_needs(lambda m: not m.hidden_size % m.num_attention_heads, "The heads must divide hidden_size."),),
    ),
    Target("qwen2", ("*",), free=("attention_windows",), fixed={"add_qkv_bias": True}, checks=(_ONE_WINDOW,)),
    Target("qwen3", ("*",), free=("attention_windows",), fixed={"qk_layernorm": True}, checks=(_ONE_WINDOW,)),
    Target("qwen3_5_text", _WITH_GDN, ("-",), ("rotary_percent",), _QWEN),
    Target("qwen3_next", _WITH_GDN, ("-E",), ("rotary_percent", "moe_router_pre_softmax"), _QWEN),
    Target("qwen3_5_moe_text", _WITH_GDN, ("E",), ("rotary_percent",), _QWEN),
    Target(
        "olmo_hybrid",
        ("G*",),
        free=("linear_allow_neg_eigval", "linear_layernorm_epsilon"),
        fixed=_OLMO,
        checks=(_needs(_is_olmo, "OLMo Hybrid needs whole blocks and linear_layernorm_epsilon=1e-5."),),
    ),
    Target("mamba2", ("M",), ("",), checks=(_WHOLE_EXPAND,)),
    Target("granitemoehybrid", _WITH_MAMBA, ("-", "E"), MULTIPLIERS, _SOFTMAX, (_WHOLE_EXPAND,)),
    Target("nemotron_h", ("M", "M*"), ("-E",), (_SCALED, "moe_latent_size"), {"squared_relu": True}, _NEMOTRON),
)
"""In the order of preference."""

_YARN = _needs(
    lambda m: not m.rotates or m.rope_type != "yarn" or (m.beta_fast, m.beta_slow) == (32, 1),
    "llama.cpp's YaRN needs beta_fast=32 beta_slow=1.",
)
_ROPE = (
    _YARN,
    _needs(
        lambda m: not m.rotates or m.rope_type != "llama3",
        "llama.cpp has Llama 3's RoPE scaling only in llama: set rope_type=yarn.",
    ),
)
_SQUARE_ATTENTION = _needs(
    lambda m: AttentionShape.from_model(m).head_dim * m.num_attention_heads == m.hidden_size,
    "llama.cpp's qwen2 needs kv_channels=null.",
)
_DOUBLE_WIDTH = _needs(
    lambda m: m.mamba_width == 2 * m.hidden_size,
    "llama.cpp's granitehybrid needs mamba_expand=2 mamba_num_heads=null.",
)
# A hybrid architecture of llama.cpp does not run without a recurrent layer.
GGUF_TARGETS = (
    Target("kimi-linear", _WITH_KDA, ("-E",), (_SCALED, *LIMITS), checks=(*_KDA, _kda_obstacles, *_ROPE)),
    Target("bailingmoe3", _WITH_KDA, ("-E",), (_SCALED, *LIMITS), checks=(*_KDA, _kda_obstacles, *_ROPE)),
    Target("qwen2", ("*",), fixed={"add_qkv_bias": True}, checks=(_SQUARE_ATTENTION, *_ROPE)),
    Target("llama", ("*",), free=("add_qkv_bias",), checks=(_YARN,)),
    Target("qwen3", ("*",), fixed={"qk_layernorm": True}, checks=_ROPE),
    Target("qwen35", ("G", "G*"), ("-",), ("rotary_percent",), _QWEN, _ROPE),
    Target("qwen3next", ("G", "G*"), ("E",), ("rotary_percent",), _QWEN, _ROPE),
    Target("qwen35moe", ("G", "G*"), ("E",), ("rotary_percent",), _QWEN, _ROPE),
    Target("mamba2", ("M",), ("",)),
    Target("granite", ("*",), ("-", "E"), MULTIPLIERS, _SOFTMAX, _ROPE),
    Target("granitehybrid", ("M", "M*"), ("-", "E"), MULTIPLIERS, _SOFTMAX, (_DOUBLE_WIDTH, *_ROPE)),
    Target("nemotron_h", ("M", "M*"), ("-",), (), {"squared_relu": True}, _NEMOTRON),
    Target("nemotron_h_moe", ("M", "M*"), ("E",), (_SCALED, "moe_latent_size"), {"squared_relu": True}, _NEMOTRON),
)
