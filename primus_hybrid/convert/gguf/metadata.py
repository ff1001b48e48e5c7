"""The keys that tell llama.cpp a model's sizes."""

from typing import Any

import gguf

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.hf.configs import NO_ROPE_FACTOR, swiglu_limits, yarn_magnitude
from primus_hybrid.convert.targets import FEED_FORWARD
from primus_hybrid.shapes import Mamba2Shape
from primus_hybrid.shapes.attention import AttentionShape


def model_keys(model: ModelConfig, architecture: str) -> dict[str, Any]:
    """For a model that `rewrites.fit` has fitted to the architecture, whose name prefixes each key in the file."""
    mixers = [symbol for symbol in model.pattern.symbols if symbol not in FEED_FORWARD]
    keys: dict[str, Any] = {
        "block_count": len(mixers),
        "vocab_size": model.vocab_size,
        "context_length": model.max_position_embeddings,
        "embedding_length": model.hidden_size,
        "feed_forward_length": model.ffn_hidden_size if "-" in model.pattern.trunk else 0,
        "attention.head_count": model.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(model.layernorm_epsilon),
    }
    if architecture != "llama":
        keys["ssm.conv_kernel"] = model.linear_conv_kernel_dim
    if "K" in mixers:
        return keys | _kda_keys(model, architecture, mixers)
    if "M" in mixers:
        mamba = Mamba2Shape.from_model(model)
        keys |= _state_keys(mamba.inner, mamba.state, mamba.num_heads, mamba.groups)
    if architecture == "mamba2":
        return keys | {"attention.head_count": mamba.num_heads}
    attention = AttentionShape.from_model(model)
    keys |= dict.fromkeys(["attention.key_length", "attention.value_length"], attention.head_dim)
    keys |= _rope_keys(model, attention.head_dim) | {"attention.head_count_kv": attention.groups}
    if architecture == "granitehybrid":
        keys["attention.head_count_kv"] = [attention.groups * (symbol == "*") for symbol in mixers]
    if architecture == "qwen35":
        heads, size = model.linear_num_value_heads, model.linear_value_head_dim
        keys |= _state_keys(heads * size, size, heads, model.linear_num_key_heads)
        keys |= {"full_attention_interval": len(mixers), "rope.dimension_sections": [attention.head_dim // 2, 0, 0, 0]}
    return keys


def _state_keys(inner: int, state: int, heads: int, groups: int) -> dict[str, Any]:
    return {"ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": heads, "ssm.group_count": groups}


def _rope_keys(model: ModelConfig, channels: int) -> dict[str, Any]:
    keys = {"rope.dimension_count": channels, "rope.freq_base": float(model.rotary_base)}
    if model.rope_type == "none":
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": NO_ROPE_FACTOR}
    if model.rope_type == "rope":
        return keys
    factor = float(model.rotary_scaling_factor)
    magnitude = yarn_magnitude(factor, model.mscale) / yarn_magnitude(factor, model.mscale_all_dim)
    return keys | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": model.original_max_position_embeddings,
        "rope.scaling.attn_factor": magnitude / yarn_magnitude(factor, 1),
    }


def _kda_keys(model: ModelConfig, architecture: str, mixers: list[str]) -> dict[str, Any]:
    feed_forwards = model.pattern.trunk[1::2]
    keys: dict[str, Any] = {
        "kda.head_dim": model.linear_value_head_dim,
        "attention.head_count_kv": [int(symbol == "+") for symbol in mixers],
        "attention.key_length": model.kv_lora_rank + model.qk_pos_emb_head_dim,
        "attention.value_length": model.kv_lora_rank,
        "attention.key_length_mla": model.qk_head_dim + model.qk_pos_emb_head_dim,
        "attention.value_length_mla": model.v_head_dim,
        "attention.kv_lora_rank": model.kv_lora_rank,
        "rope.dimension_count": model.qk_pos_emb_head_dim,
        "leading_dense_block_count": feed_forwards.count("-"),
        "expert_feed_forward_length": model.moe_ffn_hidden_size,
        "expert_shared_count": (model.moe_shared_expert_intermediate_size or 0) // model.moe_ffn_hidden_size,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }
    if "E" in model.pattern.symbols:
        keys |= {
            "expert_count": model.num_experts,
            "expert_used_count": model.moe_router_topk,
            "expert_weights_scale": float(model.moe_router_topk_scaling_factor),
            "expert_weights_norm": True,
        }
        if model.moe_router_group_topk < model.moe_router_num_groups:
            keys["expert_group_count"] = model.moe_router_num_groups
            keys["expert_group_used_count"] = model.moe_router_group_topk
    if architecture == "bailingmoe3":
        routed, shared = swiglu_limits(model, "-E")
        keys |= _rope_keys(model, model.qk_pos_emb_head_dim) | {
            "kda.safe_gate": True,
            "kda.gate_lower_bound": float(model.kda_lower_bound),
            "attention.q_lora_rank": model.q_lora_rank or 0,
            "nextn_predict_layers": model.pattern.mtp_depth,
            "swiglu_clamp_exp": routed,
            "swiglu_clamp_shexp": shared,
        }
    return keys
