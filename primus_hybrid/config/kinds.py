"""The kinds of layer, one entry for each symbol of a pattern."""

import pkgutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class LayerKind:
    """The classes of a shipped kind are given by name, because a layer's module needs torch."""

    name: str
    shape: type | str
    layer: type | str
    options: tuple[str, ...]
    """The model settings that it reads, besides those of the whole model such as `hidden_size`."""

    @cached_property
    def shape_class(self) -> Any:
        return _loaded(self.shape, "shapes")

    @cached_property
    def layer_class(self) -> Any:
        return _loaded(self.layer, "layers")


def _loaded(given: type | str, package: str) -> Any:
    return pkgutil.resolve_name(f"primus_hybrid.{package}.{given}") if isinstance(given, str) else given


_DELTA = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_conv_kernel_dim", "linear_allow_neg_eigval", "linear_layernorm_epsilon", "linear_normalization"),
)
_KDA = (*_DELTA, "kda_two_stage_gates", "kda_safe_gate", "kda_lower_bound", "kda_gate_bias")
_MAMBA = (
    *("linear_conv_kernel_dim", "mamba_expand", "mamba_num_heads", "mamba_head_dim", "mamba_state_dim"),
    *("mamba_num_groups", "mamba_pre_norm", "mamba_layernorm_epsilon"),
)
_POSITIONS = (
    *("num_attention_heads", "rope_type", "rotary_base", "rotary_scaling_factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "low_freq_factor", "high_freq_factor"),
)
_MLA = (
    *(*_POSITIONS, "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("mla_output_gate", "mla_second_latent_norm", "mla_layernorm_epsilon"),
)
_ATTENTION = (
    *(*_POSITIONS, "num_query_groups", "kv_channels", "add_qkv_bias", "qk_layernorm", "qk_layernorm_across_heads"),
    *("attention_output_gate", "attention_multiplier", "attention_windows", "rotary_percent"),
    "post_norm_attention_blocks",
)
_MOE = (
    *("num_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size", "moe_router_topk"),
    *("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_scaling_factor"),
    *("moe_router_bias_update_rate", "moe_aux_loss_coeff", "moe_swiglu_limits", "moe_shared_swiglu_limits"),
    *("moe_shared_expert_gate", "moe_latent_size", "moe_router_score_function", "moe_router_pre_softmax"),
    "squared_relu",
)
KINDS = {
    "K": LayerKind("KDA", "recurrent:KDAShape", "delta:KDA", _KDA),
    "G": LayerKind("GDN", "recurrent:GDNShape", "delta:GDN", _DELTA),
    "M": LayerKind("Mamba2", "mamba:Mamba2Shape", "mamba:Mamba2", _MAMBA),
    "+": LayerKind("MLA", "attention:MLAShape", "attention:MLA", _MLA),
    "*": LayerKind("attention", "attention:AttentionShape", "attention:GroupedQueryAttention", _ATTENTION),
    "-": LayerKind("MLP", "feed_forward:MLPShape", "feed_forward:MLP", ("ffn_hidden_size", "squared_relu")),
    "E": LayerKind("MoE", "feed_forward:MoEShape", "feed_forward:MoE", _MOE),
}
SHIPPED_SYMBOLS = frozenset(KINDS)


def kind_of(shape: object) -> LayerKind:
    return next(kind for kind in KINDS.values() if kind.shape_class is type(shape))


def unused_options(symbols: str) -> set[str]:
    """The options that no layer of this pattern reads. A registered mixer may read any of the shipped ones."""
    used = {option for symbol in set(symbols) & KINDS.keys() for option in KINDS[symbol].options}
    has_own_mixer = bool(set(symbols) & KINDS.keys() - SHIPPED_SYMBOLS)
    kinds = [kind for symbol, kind in KINDS.items() if not (has_own_mixer and symbol in SHIPPED_SYMBOLS)]
    return {option for kind in kinds for option in kind.options} - used
