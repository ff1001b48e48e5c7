"""Our model settings as the config of a transformers class. `hf_import` reads the same field tables backwards."""

import dataclasses
import math
import warnings
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.shapes import Mamba2Shape, ModelShape
from primus_hybrid.shapes.attention import AttentionShape
from primus_hybrid.shapes.feed_forward import MoEShape

# Positions divided by this turn no channel at all, which is how a class that always applies RoPE runs without it.
NO_ROPE_FACTOR = 1e30
SCAN_CHUNK = 64

_CLASSES = {
    "kimi_linear": ("KimiLinearConfig", "KimiLinearForCausalLM"),
    "bailing_hybrid": ("BailingHybridConfig", "BailingHybridForCausalLM"),
    "qwen3_5_text": ("Qwen3_5TextConfig", "Qwen3_5ForCausalLM"),
    "mamba2": ("Mamba2Config", "Mamba2ForCausalLM"),
    "granitemoehybrid": ("GraniteMoeHybridConfig", "GraniteMoeHybridForCausalLM"),
    "llama": ("LlamaConfig", "LlamaForCausalLM"),
    REMOTE_CODE: ("PrimusHybridConfig", "PrimusHybridForCausalLM"),
}


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_COMMON = _same("vocab_size", "hidden_size", "max_position_embeddings", "num_attention_heads") | {
    "rms_norm_eps": "layernorm_epsilon",
    "intermediate_size": "ffn_hidden_size",
}
_KDA_MLA_MOE = _same("q_lora_rank", "kv_lora_rank", "v_head_dim", "linear_conv_kernel_dim") | {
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
FIELDS: dict[str, dict[str, str]] = {
    "kimi_linear": _COMMON | _KDA_MLA_MOE,
    "bailing_hybrid": _COMMON | _KDA_MLA_MOE | _same("kda_safe_gate", "kda_lower_bound"),
    "qwen3_5_text": _COMMON
    | _same("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    | _same("linear_conv_kernel_dim"),
    "mamba2": _same("vocab_size", "hidden_size")
    | {
        "layer_norm_epsilon": "layernorm_epsilon",
        "expand": "mamba_expand",
        "head_dim": "mamba_head_dim",
        "state_size": "mamba_state_dim",
        "n_groups": "mamba_num_groups",
        "conv_kernel": "linear_conv_kernel_dim",
    },
    "granitemoehybrid": _COMMON
    | {
        "shared_intermediate_size": "ffn_hidden_size",
        "mamba_expand": "mamba_expand",
        "mamba_d_head": "mamba_head_dim",
        "mamba_d_state": "mamba_state_dim",
        "mamba_n_groups": "mamba_num_groups",
        "mamba_d_conv": "linear_conv_kernel_dim",
    },
    "llama": _COMMON,
    REMOTE_CODE: _same("vocab_size", "hidden_size", "max_position_embeddings"),
}
"""By model type, their field to our setting, for the values that carry over as they are."""


def _class(model_type: str, which: int) -> Any:
    """By name and not through the Auto classes: once FLA is imported, they answer `mamba2` with FLA's GPU-only one."""
    if model_type == REMOTE_CODE:
        from primus_hybrid.convert.hf import modeling_primus_hybrid

        return getattr(modeling_primus_hybrid, _CLASSES[model_type][which])
    return getattr(transformers, _CLASSES[model_type][which])


def quiet_transformers() -> None:
    """Leaves out loading bars, and the notices that GPU kernels are not in use on a CPU."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module=r"fla\.")


def config_class(model_type: str) -> type[PreTrainedConfig]:
    return _class(model_type, 0)


def model_class(model_type: str) -> type[PreTrainedModel]:
    return _class(model_type, 1)


def yarn_magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(factor)


def rope_parameters(model: ModelConfig) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(model.rotary_base)}
    if model.rope_type == "none":
        return rope | {"rope_type": "linear", "factor": NO_ROPE_FACTOR}
    if model.rope_type == "rope":
        return rope
    factor = float(model.rotary_scaling_factor)
    return rope | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": model.original_max_position_embeddings,
        **{name: float(getattr(model, name)) for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
        # Left to itself, transformers ignores mscale when mscale_all_dim is 0.
        "attention_factor": yarn_magnitude(factor, model.mscale) / yarn_magnitude(factor, model.mscale_all_dim),
    }


def swiglu_limits(model: ModelConfig, symbols: str) -> tuple[list[float], list[float]]:
    """The limits of the routed and of the shared experts, one for each sublayer that is among `symbols`."""
    layers = zip(model.pattern.symbols, ModelShape.from_model(model).all_layers, strict=True)
    moe = [layer if isinstance(layer, MoEShape) else None for symbol, layer in layers if symbol in symbols]
    routed = [float(layer.limit or 0) if layer else 0.0 for layer in moe]
    return routed, [float(layer.shared.limit or 0) if layer and layer.shared else 0.0 for layer in moe]


def _particular_fields(model: ModelConfig, model_type: str) -> dict[str, Any]:
    trunk = model.pattern.trunk
    mixers, feed_forwards = trunk[0::2], trunk[1::2]
    blocks = {
        "num_hidden_layers": len(mixers),
        "layer_types": ["full_attention" if symbol in "+*" else "linear_attention" for symbol in mixers],
    }
    rope = {"rope_parameters": rope_parameters(model)}
    attention = AttentionShape.from_model(model)
    heads = {"num_key_value_heads": attention.groups, "head_dim": attention.head_dim}
    kimi = blocks | {
        "num_key_value_heads": model.num_attention_heads,
        "mlp_layer_types": ["sparse" if symbol == "E" else "dense" for symbol in feed_forwards],
        "first_k_dense_replace": (feed_forwards + "E").index("E"),
        "n_shared_experts": (model.moe_shared_expert_intermediate_size or 0) // model.moe_ffn_hidden_size,
    }
    match model_type:
        case "kimi_linear":
            return kimi
        case "bailing_hybrid":
            routed, shared = swiglu_limits(model, "-E")
            return kimi | {
                **rope,
                "rope_theta": float(model.rotary_base),
                "head_dim": model.linear_value_head_dim,
                "short_conv_kernel_size": model.linear_conv_kernel_dim,
                "num_mtp_layers": model.pattern.mtp_depth,
                "expert_swiglu_limit_list": routed[: len(mixers)],
                "share_expert_swiglu_limit_list": shared[: len(mixers)],
            }
        case "qwen3_5_text":
            return blocks | heads
        case "mamba2":
            heads = {"num_heads": Mamba2Shape.from_model(model).num_heads}
            return heads | {"num_hidden_layers": len(trunk), "chunk_size": SCAN_CHUNK}
        case "granitemoehybrid":
            return blocks | {
                **heads,
                **rope,
                "position_embedding_type": "rope",
                "attention_multiplier": attention.head_dim**-0.5,
                "mamba_n_heads": Mamba2Shape.from_model(model).num_heads,
                "mamba_chunk_size": SCAN_CHUNK,
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
            }
        case "llama":
            return heads | rope | {"num_hidden_layers": len(mixers)}
    routed, shared = swiglu_limits(model, trunk)
    return {
        "settings": dataclasses.asdict(model),
        "derived": rope | {"swiglu_limits": routed, "shared_swiglu_limits": shared},
        "auto_map": {
            "AutoConfig": "modeling_primus_hybrid.PrimusHybridConfig",
            "AutoModel": "modeling_primus_hybrid.PrimusHybridModel",
            "AutoModelForCausalLM": "modeling_primus_hybrid.PrimusHybridForCausalLM",
        },
    }


def hf_config(
    model: ModelConfig, model_type: str, eos: int | list[int] | None = None, bos: int | None = None
) -> PreTrainedConfig:
    """The config of a model that `rewrites.fit` has fitted to this type."""
    fields = {theirs: getattr(model, ours) for theirs, ours in FIELDS[model_type].items()}
    fields |= _particular_fields(model, model_type)
    fields |= {
        "architectures": [_CLASSES[model_type][1]],
        "tie_word_embeddings": not model.untie_embeddings_and_output_weights,
        "eos_token_id": eos,
        "bos_token_id": bos,
        # The embedding of a padding token gets no gradient, which would spoil fine-tuning.
        "pad_token_id": None,
    }
    return config_class(model_type)(**fields)
