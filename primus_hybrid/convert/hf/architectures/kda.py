"""The hybrids of KDA and MLA: Kimi Linear and Ling 3.0."""

from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import swiglu_limits
from primus_hybrid.convert.engines import SGLANG_REFUSES, VLLM, attention_interval
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.kda_limits import KIMI_LIMITS, LING_LIMITS
from primus_hybrid.convert.hf.architectures.record import (
    DENSE_BLOCKS,
    Architecture,
    Fields,
    block_fields,
    block_pattern,
    same,
    translated_layers,
)
from primus_hybrid.convert.naming import Naming, Rule, Table
from primus_hybrid.convert.padding import in_equal_groups, with_one_head_count, with_served_mla_sizes
from primus_hybrid.convert.rewrites import as_kimi, as_ling, with_latent_epsilon, with_lings_mtp_only
from primus_hybrid.convert.rope import rope_parameters, rope_settings
from primus_hybrid.shapes import DeltaShape

_FIELDS = {
    **DENSE_BLOCKS,
    **same("q_lora_rank", "kv_lora_rank", "v_head_dim", "linear_conv_kernel_dim"),
    "linear_num_heads": "linear_num_value_heads",
    "linear_head_dim": "linear_value_head_dim",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "num_local_experts": "num_experts",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "num_experts_per_tok": "moe_router_topk",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
}
_KIMI_MOE: Table = {
    "gate.weight": "router",
    "gate.e_score_correction_bias": "expert_bias",
    "experts.{}.w1.weight": "experts.{}.gate_proj",
    "experts.{}.w3.weight": "experts.{}.up_proj",
    "experts.{}.w2.weight": "experts.{}.down_proj",
    **names.SHARED_EXPERT,
}


def _kimi_kda(layer: DeltaShape) -> Table:
    gates = names.modules("f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj")
    return names.delta(layer) | gates | {"A_log": Rule(["A_log"], shape=(1, 1, -1, 1))}


_KIMI = Naming(
    names.top(),
    names.LAYERS,
    {
        "K": lambda layer: names.sublayer("self_attn.", _kimi_kda(layer)),
        "+": lambda _: names.sublayer("self_attn.", names.MLA),
        "-": lambda _: names.feed_forward("mlp.", names.MLP),
        "E": lambda _: names.feed_forward("block_sparse_moe.", _KIMI_MOE),
    },
)
_LING = Naming(
    names.top("model.word_embeddings"),
    names.LAYERS,
    {
        "K": lambda layer: names.sublayer("attention.", names.delta(layer) | names.modules("f_proj")),
        "+": lambda _: names.sublayer("attention.", names.MLA_INPUTS | {"dense.weight": "o_proj"}),
        "-": lambda _: names.feed_forward("mlp.", names.MLP),
        "E": lambda _: names.feed_forward("mlp.", names.LING_MOE),
    },
    mtp=names.modules("enorm", "hnorm", "eh_proj") | {"final_layernorm.weight": "final_norm"},
)


def _read_kimi(config: Any, _: Collection[str]) -> Fields:
    feed_forwards = translated_layers(config, {"dense": "-", "sparse": "E"}, "mlp_layer_types")
    return {
        "hybrid_layer_pattern": block_pattern(config, "K", "+", feed_forwards),
        "linear_num_key_heads": config.linear_num_heads,
        "linear_key_head_dim": config.linear_head_dim,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size or None,
        "rope_type": "none",
    }


def _read_ling(config: Any, stored: Collection[str]) -> Fields:
    settings = _read_kimi(config, stored)
    pattern = settings["hybrid_layer_pattern"]
    # transformers announces MTP blocks in the config even when it saves none.
    depth = sum(name.endswith(".eh_proj.weight") for name in stored)

    def limits(by_block: list[float]) -> list[float]:
        kept = [float(limit) for limit, symbol in zip(by_block, pattern[1::2], strict=True) if symbol == "E"]
        return kept + kept[-1:] * depth if any(kept) else []

    return settings | {
        "rope_type": "rope",
        **rope_settings(config),
        "hybrid_layer_pattern": pattern + "/+E" * depth,
        "kda_two_stage_gates": False,
        "mla_output_gate": True,
        "moe_swiglu_limits": limits(config.swiglu_limits),
        "moe_shared_swiglu_limits": limits(config.swiglu_limits_shared),
    }


def _write_kimi(model: ModelConfig) -> Fields:
    feed_forwards = model.pattern.trunk[1::2]
    return block_fields(model) | {
        "num_key_value_heads": model.num_attention_heads,
        "mlp_layer_types": ["sparse" if symbol == "E" else "dense" for symbol in feed_forwards],
        "first_k_dense_replace": (feed_forwards + "E").index("E"),
        "n_shared_experts": (model.moe_shared_expert_intermediate_size or 0) // model.moe_ffn_hidden_size,
    }


def _write_ling(model: ModelConfig) -> Fields:
    (routed, shared), blocks = swiglu_limits(model, "-E"), len(model.pattern.trunk) // 2
    return _write_kimi(model) | {
        "rope_parameters": rope_parameters(model),
        "rope_theta": float(model.rotary_base),
        "head_dim": model.linear_value_head_dim,
        "short_conv_kernel_size": model.linear_conv_kernel_dim,
        "num_mtp_layers": model.pattern.mtp_depth,
        "expert_swiglu_limit_list": routed[:blocks],
        "share_expert_swiglu_limit_list": shared[:blocks],
    }


def _as_kimis_release(model: ModelConfig) -> Fields:
    """vLLM finds the KDA layers here. They are counted from 1."""
    numbered = list(enumerate(model.pattern.trunk[0::2], 1))
    return {
        "mla_use_nope": True,
        "max_position_embeddings": model.max_position_embeddings,
        "linear_attn_config": {
            "kda_layers": [number for number, symbol in numbered if symbol == "K"],
            "full_attn_layers": [number for number, symbol in numbered if symbol == "+"],
            "num_heads": model.linear_num_value_heads,
            "head_dim": model.linear_value_head_dim,
            "short_conv_kernel_size": model.linear_conv_kernel_dim,
        },
    }


def _as_lings_release(model: ModelConfig) -> Fields:
    respelt = ("max_position_embeddings", "num_experts_per_tok", "n_group")
    return {name: getattr(model, _FIELDS[name]) for name in respelt} | {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "layer_group_size": attention_interval(model) or 1,
        "head_dim": model.linear_value_head_dim,
        # vLLM multiplies this by the number of shared experts.
        "moe_shared_expert_intermediate_size": model.moe_ffn_hidden_size,
        "norm_topk_prob": True,
        "score_function": "sigmoid",
        "router_dtype": "fp32",
        "moe_router_enable_expert_bias": True,
        "no_kda_lora": True,
        "use_bias": False,
        "use_mla_nope": model.rope_type == "none",
        "gated_attention_proj_granularity_type": "head_wise",
    }


def _kda_head_dim(model: ModelConfig) -> Fields:
    """vLLM takes it from `head_dim`, which transformers' config overwrites with the number of rotated channels."""
    size = model.linear_value_head_dim
    return {} if size == model.qk_pos_emb_head_dim else {"head_dim": size}


_SPELLINGS = ("first_k_dense_replace", "head_dim", "qk_head_dim", "num_key_value_heads")
RECORDS = (
    Architecture(
        "kimi_linear",
        ("KimiLinearConfig", "KimiLinearForCausalLM"),
        (_KIMI,),
        _FIELDS,
        _read_kimi,
        _write_kimi,
        lambda weights: with_latent_epsilon(as_kimi(weights)),
        for_other_readers=_as_kimis_release,
        pad=with_served_mla_sizes,
        limits=KIMI_LIMITS,
        refusals=SGLANG_REFUSES,
        fixed={"mla_use_nope": (True,)},
        spellings=(*_SPELLINGS, "linear_attn_config"),
        ties=False,
    ),
    Architecture(
        "bailing_hybrid",
        ("BailingHybridConfig", "BailingHybridForCausalLM"),
        (_LING,),
        _FIELDS | same("kda_safe_gate", "kda_lower_bound"),
        _read_ling,
        _write_ling,
        lambda weights: with_latent_epsilon(as_ling(weights)),
        with_lings_mtp_only,
        _as_lings_release,
        pad=lambda weights: with_served_mla_sizes(in_equal_groups(with_one_head_count(weights))),
        limits=LING_LIMITS,
        # vLLM knows Ling only by the name of its released class, and transformers' class has another.
        refusals={**SGLANG_REFUSES, VLLM: lambda _: {"architectures": ["BailingHybridForCausalLM"]}},
        vllm_overrides=_kda_head_dim,
        spellings=(*_SPELLINGS, "layer_group_size", "short_conv_kernel_size", "num_nextn_predict_layers"),
        ties=False,
    ),
)
