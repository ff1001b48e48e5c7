"""Mamba2 without MLPs. FLA's folders and state-spaces' own are read as this class."""

from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import ONE_MAMBA_GROUP, SGLANG_REFUSES, TRANSFORMERS_4_REFUSES
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import SCAN_CHUNK, Architecture, Fields, same
from primus_hybrid.convert.naming import Naming
from primus_hybrid.convert.rewrites import untied

_NAMING = Naming(
    names.top("backbone.embeddings", "backbone.norm_f"),
    "backbone.layers.{}.",
    {"M": lambda layer: names.sublayer("mixer.", names.mamba2(layer), "norm")},
)
_FIELDS = same("vocab_size", "hidden_size") | {
    "layer_norm_epsilon": "layernorm_epsilon",
    "head_dim": "mamba_head_dim",
    "state_size": "mamba_state_dim",
    "n_groups": "mamba_num_groups",
    "conv_kernel": "linear_conv_kernel_dim",
}


def _read(config: Any, _: Collection[str]) -> Fields:
    return {
        "hybrid_layer_pattern": "M" * config.num_hidden_layers,
        "mamba_expand": config.expand,
        "max_position_embeddings": getattr(config, "max_position_embeddings", ModelConfig.max_position_embeddings),
    }


def _write(model: ModelConfig) -> Fields:
    return {
        "expand": model.mamba_width // model.hidden_size,
        "num_heads": model.mamba_width // model.mamba_head_dim,
        "num_hidden_layers": len(model.pattern.trunk),
        "chunk_size": SCAN_CHUNK,
    }


def _for_other_readers(model: ModelConfig) -> Fields:
    """Without a context, vLLM takes 2,048. transformers 4 cannot read how version 5 spells the default limit."""
    return {"max_position_embeddings": model.max_position_embeddings, "time_step_limit": None}


RECORDS = (
    Architecture(
        "mamba2",
        ("Mamba2Config", "Mamba2ForCausalLM"),
        (_NAMING,),
        _FIELDS,
        _read,
        _write,
        untied,  # SGLang's class never ties.
        for_other_readers=_for_other_readers,
        limits=(ONE_MAMBA_GROUP,),
        refusals={**SGLANG_REFUSES, **TRANSFORMERS_4_REFUSES},
        spellings=("num_heads",),
    ),
)
