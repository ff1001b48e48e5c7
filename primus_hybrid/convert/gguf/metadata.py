"""The keys that tell llama.cpp a model's sizes."""

from typing import Any

import gguf

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import FEED_FORWARD, swiglu_limits
from primus_hybrid.convert.rope import NO_ROPE_FACTOR, yarn_magnitude
from primus_hybrid.shapes import Mamba2Shape
from primus_hybrid.shapes.attention import AttentionShape

Keys = dict[str, Any]


def _mixers(model: ModelConfig) -> list[str]:
    return [symbol for symbol in model.pattern.symbols if symbol not in FEED_FORWARD]


def _common(model: ModelConfig) -> Keys:
    keys: Keys = {
        "block_count": len(_mixers(model)),
        "vocab_size": model.vocab_size,
        "context_length": model.max_position_embeddings,
        "embedding_length": model.hidden_size,
        "feed_forward_length": model.ffn_hidden_size if "-" in model.pattern.trunk else 0,
        "attention.head_count": model.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(model.layernorm_epsilon),
    }
    if "E" in model.pattern.symbols:
        keys |= {
            "expert_count": model.num_experts,
            "expert_used_count": model.moe_router_topk,
            "expert_feed_forward_length": model.moe_ffn_hidden_size,
            "expert_shared_feed_forward_length": model.moe_shared_expert_intermediate_size or 0,
            "expert_weights_scale": float(model.moe_router_topk_scaling_factor),
            "expert_weights_norm": True,
        }
        if model.moe_router_group_topk < model.moe_router_num_groups:
            keys["expert_group_count"] = model.moe_router_num_groups
            keys["expert_group_used_count"] = model.moe_router_group_topk
    return keys


def _state(model: ModelConfig, inner: int, state: int, heads: int, groups: int) -> Keys:
    sizes = {"inner_size": inner, "state_size": state, "time_step_rank": heads, "group_count": groups}
    return {f"ssm.{name}": size for name, size in sizes.items()} | {"ssm.conv_kernel": model.linear_conv_kernel_dim}


def _mamba_state(model: ModelConfig) -> Keys:
    mamba = Mamba2Shape.from_model(model)
    return _state(model, mamba.inner, mamba.state, mamba.num_heads, mamba.groups)


def _rope(model: ModelConfig, channels: int) -> Keys:
    keys = {"rope.dimension_count": channels, "rope.freq_base": float(model.rotary_base)}
    if model.rope_type == "none":
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": NO_ROPE_FACTOR}
    if model.rope_type != "yarn":  # Llama 3's scaling is a tensor.
        return keys
    factor = float(model.rotary_scaling_factor)
    magnitude = yarn_magnitude(factor, model.mscale) / yarn_magnitude(factor, model.mscale_all_dim)
    return keys | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": model.original_max_position_embeddings,
        "rope.scaling.attn_factor": magnitude / yarn_magnitude(factor, 1),
    }


def transformer_keys(model: ModelConfig) -> Keys:
    attention = AttentionShape.from_model(model)
    return {
        **_common(model),
        **_rope(model, attention.head_dim - attention.unrotated),
        **dict.fromkeys(["attention.key_length", "attention.value_length"], attention.head_dim),
        "attention.head_count_kv": attention.groups,
    }


def _key_heads(model: ModelConfig, symbols: str | list[str]) -> Keys:
    """A layer without them is not attention."""
    groups = AttentionShape.from_model(model).groups
    return {"attention.head_count_kv": [groups if own == "*" else 0 for own in symbols]}


def qwen_hybrid_keys(model: ModelConfig) -> Keys:
    keys, mixers = transformer_keys(model), _mixers(model)
    heads, size, pairs = model.linear_num_value_heads, model.linear_value_head_dim, keys["rope.dimension_count"] // 2
    return keys | {
        **_state(model, heads * size, size, heads, model.linear_num_key_heads),
        "attention.recurrent_layers": [symbol == "G" for symbol in mixers],
        "full_attention_interval": mixers.index("*") + 1,
        # The pairs are dealt in turn to three axes, which on text all hold the position. The fourth holds 0.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }


def mamba2_keys(model: ModelConfig) -> Keys:
    state = _mamba_state(model)
    return _common(model) | state | {"attention.head_count": state["ssm.time_step_rank"]}


def granite_keys(model: ModelConfig) -> Keys:
    keys = transformer_keys(model)
    if "M" in model.pattern.trunk:
        keys |= _mamba_state(model) | _key_heads(model, _mixers(model))
    if "E" in model.pattern.trunk:
        keys["feed_forward_length"] = model.moe_ffn_hidden_size
    return keys | {
        "embedding_scale": float(model.embedding_multiplier),
        "residual_scale": float(model.residual_multiplier),
        "logit_scale": float(model.logits_scaling),
        "attention.scale": float(model.attention_multiplier or keys["attention.key_length"] ** -0.5),
    }


def nemotron_keys(model: ModelConfig) -> Keys:
    trunk, widths = model.pattern.trunk, {"-": model.ffn_hidden_size, "E": model.moe_ffn_hidden_size}
    return {
        **{name: value for name, value in transformer_keys(model).items() if not name.startswith("rope.")},
        **_mamba_state(model),
        **_key_heads(model, trunk),
        **({"moe_latent_size": model.moe_latent_size} if model.moe_latent_size else {}),
        "block_count": len(trunk),
        "feed_forward_length": [widths.get(symbol, 0) for symbol in trunk],
        "attention.layer_norm_epsilon": float(model.layernorm_epsilon),
    }


def kimi_keys(model: ModelConfig) -> Keys:
    return _common(model) | {
        "ssm.conv_kernel": model.linear_conv_kernel_dim,
        "kda.head_dim": model.linear_value_head_dim,
        "attention.head_count_kv": [int(symbol == "+") for symbol in _mixers(model)],
        "attention.key_length": model.kv_lora_rank + model.qk_pos_emb_head_dim,
        "attention.value_length": model.kv_lora_rank,
        "attention.key_length_mla": model.qk_head_dim + model.qk_pos_emb_head_dim,
        "attention.value_length_mla": model.v_head_dim,
        "attention.kv_lora_rank": model.kv_lora_rank,
        "rope.dimension_count": model.qk_pos_emb_head_dim,
        "leading_dense_block_count": model.pattern.trunk[1::2].count("-"),
        "expert_feed_forward_length": model.moe_ffn_hidden_size,
        "expert_shared_count": (model.moe_shared_expert_intermediate_size or 0) // model.moe_ffn_hidden_size,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }


def ling_keys(model: ModelConfig) -> Keys:
    routed, shared = swiglu_limits(model, "-E")
    return kimi_keys(model) | {
        **_rope(model, model.qk_pos_emb_head_dim),
        "kda.safe_gate": True,
        "kda.gate_lower_bound": float(model.kda_lower_bound),
        "attention.q_lora_rank": model.q_lora_rank or 0,
        "nextn_predict_layers": model.pattern.mtp_depth,
        "swiglu_clamp_exp": routed,
        "swiglu_clamp_shexp": shared,
    }
