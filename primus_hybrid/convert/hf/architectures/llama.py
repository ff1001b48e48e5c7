"""The Transformers: Llama, Qwen2 with its biases, and Qwen3 with its norms of queries and keys."""

from collections.abc import Collection
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import windows
from primus_hybrid.convert.hf import names
from primus_hybrid.convert.hf.architectures.record import (
    DENSE_BLOCKS,
    Architecture,
    Fields,
    head_fields,
    head_settings,
    translated_layers,
)
from primus_hybrid.convert.naming import Naming
from primus_hybrid.convert.rewrites import in_blocks
from primus_hybrid.convert.rope import rope_parameters, rope_settings
from primus_hybrid.errors import UserError

_NAMING = Naming(
    names.top(),
    names.LAYERS,
    {
        "*": lambda layer: names.sublayer("self_attn.", names.attention(layer)),
        "-": lambda _: names.feed_forward("mlp.", names.MLP),
    },
)


def _read(config: Any, _: Collection[str]) -> Fields:
    return head_settings(config) | rope_settings(config) | {"hybrid_layer_pattern": "*-" * config.num_hidden_layers}


def _write(model: ModelConfig) -> Fields:
    blocks = len(model.pattern.trunk) // 2
    return head_fields(model) | {"rope_parameters": rope_parameters(model), "num_hidden_layers": blocks}


def _write_qwen(model: ModelConfig) -> Fields:
    sizes = windows(model)
    return _write(model) | {
        "layer_types": ["sliding_attention" if size else "full_attention" for size in sizes],
        "use_sliding_window": any(sizes),
        "sliding_window": max(sizes) or None,
        "max_window_layers": next((index for index, size in enumerate(sizes) if size), len(sizes)),
    }


def _through_transformers(model: ModelConfig) -> Fields:
    """The servers' own classes for Qwen drop windows. Under this name they run transformers' code, which has them."""
    return {"architectures": ["TransformersForCausalLM"]} if any(windows(model)) else {}


def _qwen(model_type: str, prefix: str, option: str, **others: Any) -> Architecture:
    def read(config: Any, stored: Collection[str]) -> Fields:
        sizes = translated_layers(config, {"full_attention": 0, "sliding_attention": config.sliding_window or None})
        if None in sizes:
            raise UserError("config.json has sliding_attention layers, but no sliding_window or use_sliding_window.")
        return _read(config, stored) | {option: True, "attention_windows": sizes if any(sizes) else []}

    classes, spellings = (f"{prefix}Config", f"{prefix}ForCausalLM"), ("use_sliding_window", "max_window_layers")
    return Architecture(
        model_type,
        classes,
        (_NAMING,),
        DENSE_BLOCKS,
        read,
        _write_qwen,
        in_blocks,
        for_other_readers=_through_transformers,
        spellings=spellings,
        **others,
    )


RECORDS = (
    Architecture("llama", ("LlamaConfig", "LlamaForCausalLM"), (_NAMING,), DENSE_BLOCKS, _read, _write, in_blocks),
    _qwen("qwen2", "Qwen2", "add_qkv_bias", fixed={"attention_bias": ()}, imposed_split="qwen2"),
    _qwen("qwen3", "Qwen3", "qk_layernorm"),
)
