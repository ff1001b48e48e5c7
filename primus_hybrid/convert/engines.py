"""The programs that load a transformers folder with code of their own, and how a class's record states their limits.

The limits are those of vLLM 0.36, SGLang 1.0 and transformers 4.57.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.attention import AttentionShape

VLLM, SGLANG, TRANSFORMERS_4 = "vLLM", "SGLang", "transformers 4"
SERVERS = (VLLM, SGLANG)
ENGINES = (*SERVERS, TRANSFORMERS_4)


@dataclass(frozen=True)
class Limit:
    """What some engines need of a model, once it is fitted to a class."""

    engines: tuple[str, ...]
    holds: Callable[[ModelConfig], bool]
    needs: str
    """Completes "It needs", and names the setting."""
    is_silent: bool = True
    """Whether they would load another model too, and compute something else."""


Refusals = Mapping[str, Callable[[str], dict[str, Any]]]
"""By engine, from the reason to keys of config.json that keep this engine alone from loading the folder."""

SGLANG_REFUSAL_KEY = "full_attention_layer_ids"
SGLANG_REFUSES: Refusals = {SGLANG: lambda reason: {SGLANG_REFUSAL_KEY: reason}}
"""SGLang's configs of hybrids have a read-only property of this name. They fail on the key, and log its value."""
TRANSFORMERS_4_REFUSAL_KEY = "pruned_heads"
TRANSFORMERS_4_REFUSES: Refusals = {TRANSFORMERS_4: lambda reason: {TRANSFORMERS_4_REFUSAL_KEY: {reason: []}}}
"""transformers 4 wants layers' numbers there, and fails with the reason. Version 5 no longer reads the key."""

ONE_MAMBA_GROUP = Limit(
    (TRANSFORMERS_4,),
    lambda model: "M" not in model.pattern.trunk or model.mamba_num_groups == 1,
    "mamba_num_groups=1, because its norm takes all groups together",
)


WIDEST_CONVOLUTION = {VLLM: 7, SGLANG: 4}
"""Their Triton kernels have a branch for each width up to this, and no check for a larger one."""


def _convolution_limit(engine: str) -> Limit:
    widest = WIDEST_CONVOLUTION[engine]
    return Limit(
        (engine,),
        lambda model: not set(model.pattern.trunk) & set("KGM") or model.linear_conv_kernel_dim <= widest,
        f"linear_conv_kernel_dim={widest} or less",
    )


def _fits_yarns_table(model: ModelConfig) -> bool:
    """The servers tabulate YaRN's angles for the extended context only, and would read past that."""
    extended = model.original_max_position_embeddings * model.rotary_scaling_factor
    return model.rope_type != "yarn" or model.max_position_embeddings <= extended


COMMON_LIMITS = (
    *map(_convolution_limit, SERVERS),
    Limit(
        SERVERS,
        _fits_yarns_table,
        "max_position_embeddings of at most original_max_position_embeddings x rotary_scaling_factor",
    ),
)
"""These hold for every stock class."""


def _attention_width(model: ModelConfig) -> int:
    return AttentionShape.from_model(model).head_dim * model.num_attention_heads


def head_size_limits(*engines: str) -> tuple[Limit, Limit]:
    """For engines that ignore `head_dim`. Their loaders cut off a matrix that is too large, and fail on a small one."""
    needs = "heads that together are as wide as hidden_size: kv_channels=null"
    return (
        Limit(engines, lambda model: _attention_width(model) <= model.hidden_size, needs),
        Limit(engines, lambda model: _attention_width(model) >= model.hidden_size, needs, is_silent=False),
    )


def attention_interval(model: ModelConfig) -> int | None:
    """The n for which every n-th block has attention and no other, if there is one."""
    has_attention = [symbol in "+*" for symbol in model.pattern.trunk[0::2]]
    if not any(has_attention):
        return None
    interval = has_attention.index(True) + 1
    is_regular = all(has == (number % interval == 0) for number, has in enumerate(has_attention, 1))
    return interval if is_regular else None
