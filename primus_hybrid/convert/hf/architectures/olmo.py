"""OLMo Hybrid: Gated DeltaNet blocks with the norm first, and attention blocks with it last."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import OLMO_LINEAR_EPSILON
from primus_hybrid.convert.engines import SGLANG, VLLM, Limit, head_size_limits
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import (
    DENSE_BLOCKS,
    GDN,
    Architecture,
    Fields,
    block_fields,
    block_pattern,
    head_fields,
    head_settings,
    same,
)
from primus_hybrid.convert.naming import Naming, Table
from primus_hybrid.convert.rope import rope_parameters, rope_settings
from primus_hybrid.shapes import DeltaShape


def _with_one_convolution(layer: DeltaShape) -> Table:
    others = {name: row for name, row in names.delta(layer).items() if "conv1d" not in name}
    return others | {"conv1d.weight": names.conv(layer.conv_width, "q_conv", "k_conv", "v_conv")}


def _with_convolution_in_thirds(layer: DeltaShape) -> Table:
    """`save_pretrained` cuts the convolution evenly, and not where the queries and the keys end."""
    whole = names.conv(layer.conv_width, "q_conv", "k_conv", "v_conv")
    rows = range(2 * layer.keys + layer.value_heads * layer.value_dim)
    third = math.ceil(len(rows) / 3)
    return names.delta(layer) | {
        f"{name}_conv1d.weight": dataclasses.replace(whole, index=rows[at * third : (at + 1) * third])
        for at, name in enumerate("qkv")
    }


def _naming(gdn: Callable[[DeltaShape], Table]) -> Naming:
    return Naming(
        names.top(),
        names.LAYERS,
        {
            "G": lambda layer: names.sublayer("linear_attn.", gdn(layer)),
            "G-": lambda _: names.feed_forward("mlp.", names.MLP),
            "*": lambda layer: names.sublayer("self_attn.", names.attention(layer), "post_attention_layernorm"),
            "*-": lambda _: names.sublayer("mlp.", names.MLP, "post_feedforward_layernorm"),
        },
    )


def _read(config: Any, _: Collection[str]) -> Fields:
    rotates = (config.rope_parameters or {}).get("rope_theta") is not None
    return {
        **head_settings(config),
        **(rope_settings(config) if rotates else {"rope_type": "none"}),
        **dict.fromkeys(("post_norm_attention_blocks", "qk_layernorm", "qk_layernorm_across_heads"), True),
        "hybrid_layer_pattern": block_pattern(config, "G", "*", "-" * config.num_hidden_layers),
        "linear_layernorm_epsilon": OLMO_LINEAR_EPSILON,
    }


def _write(model: ModelConfig) -> Fields:
    rope = {"rope_type": "default", "rope_theta": None} if model.rope_type == "none" else rope_parameters(model)
    return block_fields(model) | head_fields(model) | {"rope_parameters": rope}


_NO_CLASS_IN_SGLANG = Limit(
    (SGLANG,), lambda _: False, "Qwen3.5's blocks: post_norm_attention_blocks=false", is_silent=False
)
RECORDS = (
    Architecture(
        "olmo_hybrid",
        ("OlmoHybridConfig", "OlmoHybridForCausalLM"),
        tuple(map(_naming, (names.delta, _with_convolution_in_thirds, _with_one_convolution))),
        DENSE_BLOCKS | GDN | same("linear_allow_neg_eigval"),
        _read,
        _write,
        limits=(*head_size_limits(VLLM), _NO_CLASS_IN_SGLANG),
        refusals={SGLANG: lambda _: {}},
    ),
)
