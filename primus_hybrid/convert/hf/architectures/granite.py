"""Granite 4: Mamba2 and attention, a shared MLP with or without experts beside it, and four multipliers."""

import math
from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import (
    ONE_MAMBA_GROUP,
    SERVERS,
    SGLANG_REFUSES,
    TRANSFORMERS_4_REFUSES,
    Limit,
    head_size_limits,
)
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import (
    BLOCKS,
    SCAN_CHUNK,
    Architecture,
    Fields,
    block_fields,
    block_pattern,
    head_fields,
    head_settings,
    same,
)
from primus_hybrid.convert.naming import Naming, Rule, Table
from primus_hybrid.convert.padding import with_a_shared_expert
from primus_hybrid.convert.rewrites import in_even_blocks
from primus_hybrid.convert.rope import rope_parameters, rope_settings
from primus_hybrid.convert.weights import Weights
from primus_hybrid.shapes.attention import AttentionShape
from primus_hybrid.shapes.feed_forward import MoEShape

_FIELDS = {
    **BLOCKS,
    **same("embedding_multiplier", "residual_multiplier", "logits_scaling"),
    "mamba_d_state": "mamba_state_dim",
    "mamba_n_groups": "mamba_num_groups",
    "mamba_d_conv": "linear_conv_kernel_dim",
}
_EXPERTS = {
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "intermediate_size": "moe_ffn_hidden_size",
    "router_aux_loss_coef": "moe_aux_loss_coeff",
}


def _shared_mlp(ours: str = "") -> names.Rows:
    return {
        "shared_mlp.input_linear.weight": Rule([f"{ours}gate_proj", f"{ours}up_proj"]),
        "shared_mlp.output_linear.weight": f"{ours}down_proj",
    }


def _experts(layer: MoEShape) -> Table:
    inputs, outputs = names.stacked_experts(layer).values()
    shared = _shared_mlp("shared_experts.")
    if not layer.shared:  # The class then has one of no width.
        empty = Rule([], shape=(0, layer.hidden)), Rule([], shape=(layer.hidden, 0))
        shared = dict(zip(shared, empty, strict=True))
    return shared | {
        "block_sparse_moe.router.layer.weight": "router",
        "block_sparse_moe.input_linear.weight": inputs,
        "block_sparse_moe.output_linear.weight": outputs,
    }


_NAMING = Naming(
    names.top(),
    names.LAYERS,
    {
        "M": lambda layer: names.sublayer("mamba.", names.mamba2(layer)),
        "*": lambda layer: names.sublayer("self_attn.", names.attention(layer)),
        "-": lambda _: names.feed_forward("", _shared_mlp()),
        "E": lambda layer: names.feed_forward("", _experts(layer)),
    },
)


def _read(config: Any, _: Collection[str]) -> Fields:
    feed_forward, shared = "E" if config.num_local_experts else "-", config.shared_intermediate_size
    settings = {"ffn_hidden_size": shared}
    if feed_forward == "E":
        settings = {ours: getattr(config, theirs) for theirs, ours in _EXPERTS.items()}
        settings |= {"moe_router_score_function": "softmax", "moe_shared_expert_intermediate_size": shared or None}
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return settings | {
        **head_settings(config),
        **(rope_settings(config) if config.position_embedding_type == "rope" else {"rope_type": "none"}),
        "hybrid_layer_pattern": block_pattern(config, "M", "*", feed_forward * config.num_hidden_layers),
        "attention_multiplier": None if config.attention_multiplier == head_dim**-0.5 else config.attention_multiplier,
        "mamba_expand": config.mamba_expand,
        "mamba_head_dim": config.mamba_d_head,
    }


def _write(model: ModelConfig) -> Fields:
    trunk = model.pattern.trunk
    # The class checks Mamba2's sizes even where it has no such layer.
    width, head_dim = (model.mamba_width, model.mamba_head_dim) if "M" in trunk else (model.hidden_size,) * 2
    fields = dict.fromkeys(("intermediate_size", "shared_intermediate_size"), model.ffn_hidden_size)
    fields |= {"num_local_experts": 0, "num_experts_per_tok": 0}
    if "E" in trunk:
        fields = {theirs: getattr(model, ours) for theirs, ours in _EXPERTS.items()}
        fields["shared_intermediate_size"] = model.moe_shared_expert_intermediate_size or 0
    positions = {"position_embedding_type": "rope", "rope_parameters": rope_parameters(model)}
    return {
        **fields,
        **block_fields(model),
        **head_fields(model),
        **({"position_embedding_type": "nope"} if model.rope_type == "none" else positions),
        "attention_multiplier": model.attention_multiplier or AttentionShape.from_model(model).head_dim ** -0.5,
        "mamba_expand": width // model.hidden_size,
        "mamba_n_heads": width // head_dim,
        "mamba_d_head": head_dim,
        "mamba_chunk_size": SCAN_CHUNK,
    }


def _rewrite(weights: Weights) -> Weights:
    """Attention of zeros has heads that together are as wide as the stream, as other engines assume."""
    hidden = weights.model.hidden_size
    size = math.gcd(hidden, 64)
    return in_even_blocks(weights, num_attention_heads=hidden // size, kv_channels=size, rope_type="none")


def _older_layer_types(model: ModelConfig) -> Fields:
    """transformers 4 and SGLang know only these names, and transformers 5 translates them."""
    return {"layer_types": ["mamba" if symbol == "M" else "attention" for symbol in model.pattern.trunk[0::2]]}


_SHARED_EXPERT = Limit(
    SERVERS,
    lambda model: "E" not in model.pattern.trunk or bool(model.moe_shared_expert_intermediate_size),
    "a shared expert: moe_shared_expert_intermediate_size",
    is_silent=False,
)
RECORDS = (
    Architecture(
        "granitemoehybrid",
        ("GraniteMoeHybridConfig", "GraniteMoeHybridForCausalLM"),
        (_NAMING,),
        _FIELDS,
        _read,
        _write,
        _rewrite,
        for_other_readers=_older_layer_types,
        pad=with_a_shared_expert,
        limits=(*head_size_limits(*SERVERS), _SHARED_EXPERT, ONE_MAMBA_GROUP),
        refusals={**SGLANG_REFUSES, **TRANSFORMERS_4_REFUSES},
        spellings=("mamba_n_heads",),
    ),
)
