"""Nemotron-H: single sublayers of Mamba2, attention without positions, and squared-ReLU MLPs or experts."""

from collections.abc import Callable, Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import SGLANG_REFUSES
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import (
    SCAN_CHUNK,
    SIZES,
    Architecture,
    Fields,
    head_fields,
    head_settings,
    translated_layers,
)
from primus_hybrid.convert.naming import Naming, Table
from primus_hybrid.convert.rewrites import untied, with_inert_attention
from primus_hybrid.shapes import Mamba2Shape
from primus_hybrid.shapes.feed_forward import MoEShape

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_FIELDS = SIZES | {
    "layer_norm_epsilon": "layernorm_epsilon",
    "intermediate_size": "ffn_hidden_size",
    "mamba_head_dim": "mamba_head_dim",
    "ssm_state_size": "mamba_state_dim",
    "n_groups": "mamba_num_groups",
    "conv_kernel": "linear_conv_kernel_dim",
}
_EXPERTS = {
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
}
_BESIDE_EXPERTS: Table = {
    "gate.weight": "router",
    "gate.e_score_correction_bias": "expert_bias",
    "fc1_latent_proj.weight": "latent_down_proj",
    "fc2_latent_proj.weight": "latent_up_proj",
    **names.SHARED_EXPERT,
}


def _naming(experts: Callable[[MoEShape], Table]) -> Naming:
    return Naming(
        names.top("backbone.embeddings", "backbone.norm_f"),
        "backbone.layers.{}.",
        {
            "M": lambda layer: names.sublayer("mixer.", names.mamba2(layer), "norm"),
            "*": lambda layer: names.sublayer("mixer.", names.attention(layer), "norm"),
            "-": lambda _: names.sublayer("mixer.", names.MLP, "norm"),
            "E": lambda layer: names.sublayer("mixer.", {**_BESIDE_EXPERTS, **experts(layer)}, "norm"),
        },
        paired=False,
    )


def _read(config: Any, _: Collection[str]) -> Fields:
    pattern = "".join(translated_layers(config, {kind: symbol for symbol, kind in _KINDS.items()}))
    return {
        **head_settings(config),
        **{ours: getattr(config, theirs) for theirs, ours in _EXPERTS.items() if "E" in pattern},
        "hybrid_layer_pattern": pattern,
        "mamba_num_heads": config.mamba_num_heads,
        "squared_relu": True,
        "rope_type": "none",
    }


def _write(model: ModelConfig) -> Fields:
    trunk = model.pattern.trunk
    return {
        **head_fields(model),
        **{theirs: getattr(model, ours) for theirs, ours in _EXPERTS.items() if "E" in trunk},
        "layers_block_type": [_KINDS[symbol] for symbol in trunk],
        "mamba_num_heads": Mamba2Shape.from_model(model).num_heads,
        "chunk_size": SCAN_CHUNK,
    }


RECORDS = (
    Architecture(
        "nemotron_h",
        ("NemotronHConfig", "NemotronHForCausalLM"),
        (_naming(lambda _: names.EXPERTS), _naming(names.stacked_experts)),
        _FIELDS,
        _read,
        _write,
        lambda weights: with_inert_attention(untied(weights), "*", ""),
        for_other_readers=lambda model: {"hybrid_override_pattern": model.pattern.trunk},
        refusals=SGLANG_REFUSES,
        fixed={"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu", "swish")},
        spellings=("hybrid_override_pattern", "mamba_n_groups", "mamba_d_conv", "mamba_dt_limit"),
        ties=False,
    ),
)
