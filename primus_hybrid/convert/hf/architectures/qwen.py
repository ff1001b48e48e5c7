"""Qwen's hybrids of Gated DeltaNet and gated attention: Qwen3.5, Qwen3.5 with experts, and Qwen3-Next."""

from collections.abc import Callable, Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import SGLANG, SGLANG_REFUSES, Limit, attention_interval
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import (
    BLOCKS,
    DENSE_BLOCKS,
    GDN,
    Architecture,
    Fields,
    block_fields,
    block_pattern,
    head_fields,
    head_settings,
)
from primus_hybrid.convert.naming import Naming, Rule, Table, gated_attention_rules, interleaved_rows
from primus_hybrid.convert.rewrites import as_qwen_hybrid, untied, with_mup_factor_in_head
from primus_hybrid.convert.rope import rope_parameters, rope_settings
from primus_hybrid.convert.weights import Weights
from primus_hybrid.shapes import DeltaShape
from primus_hybrid.shapes.attention import AttentionShape
from primus_hybrid.shapes.feed_forward import MoEShape

# Every norm but GDN's own multiplies by 1 + w.
_SHIFT = -1
_EXPERTS = {
    "num_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "router_aux_loss_coef": "moe_aux_loss_coeff",
}


def _attention(layer: AttentionShape) -> Table:
    return {
        **{f"{name}_proj.weight": rule for name, rule in gated_attention_rules(layer).items()},
        **{f"{name}_norm.weight": Rule([f"{name}_norm"], shift=_SHIFT) for name in "qk"},
        **names.modules("o_proj"),
    }


def _gdn_by_key_head(layer: DeltaShape) -> Table:
    keys, heads = layer.keys, layer.value_heads
    values = heads * layer.value_dim
    return {name: row for name, row in names.qwen_gdn(layer).items() if not name.startswith("in_proj")} | {
        "in_proj_qkvz.weight": Rule(
            ["q_proj", "k_proj", "v_proj", "g_proj"], interleaved_rows(layer.key_heads, keys, keys, values, values)
        ),
        "in_proj_ba.weight": Rule(["b_proj", "a_proj"], interleaved_rows(layer.key_heads, heads, heads)),
    }


def _namings(gdn: Callable[[DeltaShape], Table]) -> tuple[Naming, ...]:
    shared = {f"shared_expert.{theirs}": f"shared_experts.{ours}" for theirs, ours in names.MLP.items()}
    others = {"gate.weight": "router", "shared_expert_gate.weight": "shared_gate", **shared}

    def naming(experts: Callable[[MoEShape], Table]) -> Naming:
        return Naming(
            names.top(shift=_SHIFT),
            names.LAYERS,
            {
                "G": lambda layer: names.sublayer("linear_attn.", gdn(layer), shift=_SHIFT),
                "*": lambda layer: names.sublayer("self_attn.", _attention(layer), shift=_SHIFT),
                "-": lambda _: names.feed_forward("mlp.", names.MLP, _SHIFT),
                "E": lambda layer: names.feed_forward("mlp.", {**others, **experts(layer)}, _SHIFT),
            },
        )

    return naming(lambda _: names.EXPERTS), naming(names.stacked_experts)


def _read(config: Any, feed_forwards: str) -> Fields:
    settings = head_settings(config) | rope_settings(config, partial=True)
    settings |= dict.fromkeys(("layernorm_zero_centered_gamma", "qk_layernorm", "attention_output_gate"), True)
    if "E" in feed_forwards:
        settings |= {ours: getattr(config, theirs) for theirs, ours in _EXPERTS.items()}
        settings |= {"moe_router_score_function": "softmax", "moe_shared_expert_gate": True}
    return settings | {"hybrid_layer_pattern": block_pattern(config, "G", "*", feed_forwards)}


def _read_next(config: Any, _: Collection[str]) -> Fields:
    step, dense, has_experts = config.decoder_sparse_step, config.mlp_only_layers, config.num_experts > 0
    sparse = [has_experts and (at + 1) % step == 0 and at not in dense for at in range(config.num_hidden_layers)]
    settings = _read(config, "".join("E" if is_sparse else "-" for is_sparse in sparse))
    return settings | {"moe_router_pre_softmax": any(sparse) and not config.norm_topk_prob}


def _write(model: ModelConfig) -> Fields:
    rope = rope_parameters(model) | {"partial_rotary_factor": float(model.rotary_percent)}
    experts = {theirs: getattr(model, ours) for theirs, ours in _EXPERTS.items() if "E" in model.pattern.trunk}
    return block_fields(model) | head_fields(model) | experts | {"rope_parameters": rope}


def _write_next(model: ModelConfig) -> Fields:
    dense = [at for at, symbol in enumerate(model.pattern.trunk[1::2]) if symbol == "-"]
    return _write(model) | {"mlp_only_layers": dense, "norm_topk_prob": not model.moe_router_pre_softmax}


def _rewrite(weights: Weights) -> Weights:
    return as_qwen_hybrid(with_mup_factor_in_head(weights))


def _interval(model: ModelConfig) -> Fields:
    """SGLang reads this, and not `layer_types`."""
    interval = attention_interval(model)
    return {"full_attention_interval": interval} if interval else {}


def _next_for_other_readers(model: ModelConfig) -> Fields:
    """SGLang's config fails on a scaling in `rope_parameters`. Every reader takes the older keys."""
    return _interval(model) | ({} if model.rope_type == "rope" else {"rope_parameters": None})


_REGULAR = Limit(
    (SGLANG,),
    lambda model: bool(attention_interval(model)),
    "attention at the end of equal groups in hybrid_layer_pattern, as in G-G-G-*-",
)
_ONLY_EXPERTS = Limit(
    (SGLANG,), lambda model: "-" not in model.pattern.trunk, "an E after every mixer in hybrid_layer_pattern"
)
_COMMON: Fields = {
    "refusals": SGLANG_REFUSES,
    "spellings": ("full_attention_interval", "partial_rotary_factor"),
}
RECORDS = (
    Architecture(
        "qwen3_5_text",
        ("Qwen3_5TextConfig", "Qwen3_5ForCausalLM"),
        _namings(names.qwen_gdn)[:1],
        DENSE_BLOCKS | GDN,
        lambda config, _: _read(config, "-" * config.num_hidden_layers),
        _write,
        _rewrite,
        for_other_readers=_interval,
        limits=(_REGULAR,),
        **_COMMON,
    ),
    Architecture(
        "qwen3_5_moe_text",
        ("Qwen3_5MoeTextConfig", "Qwen3_5MoeForCausalLM"),
        _namings(names.qwen_gdn),
        BLOCKS | GDN,
        lambda config, _: _read(config, "E" * config.num_hidden_layers),
        _write,
        _rewrite,
        for_other_readers=_interval,
        limits=(_REGULAR,),
        imposed_split="qwen35",
        **_COMMON,
    ),
    Architecture(
        "qwen3_next",
        ("Qwen3NextConfig", "Qwen3NextForCausalLM"),
        _namings(_gdn_by_key_head),
        DENSE_BLOCKS | GDN,
        _read_next,
        _write_next,
        lambda weights: _rewrite(untied(weights)),  # Neither server's class ties.
        for_other_readers=_next_for_other_readers,
        limits=(_REGULAR, _ONLY_EXPERTS),
        fixed={"norm_topk_prob": ()},
        **_COMMON,
    ),
)
