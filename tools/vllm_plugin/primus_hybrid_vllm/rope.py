"""RoPE as `derived.rope_parameters` describes it."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.rotary_embedding.yarn_scaling_rope import YaRNScalingRotaryEmbedding

from primus_hybrid_vllm.config import refuse

_NO_ROPE_FACTOR = 1e30
"""An export states that it has no RoPE as linear scaling by this, which turns no channel."""
_YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor")
_SCALED = ("factor", "original_max_position_embeddings")
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": (*_SCALED, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_SCALED, *_YARN_OPTIONS),
}


class Yarn(YaRNScalingRotaryEmbedding):
    """vLLM's table ends at the original context times the factor. A longer request would read past its end."""

    def __init__(self, head_size: int, rotated: int, neox: bool, rope: dict[str, Any], context: int) -> None:
        self.context = context
        original, dtype = rope["original_max_position_embeddings"], torch.get_default_dtype()
        options = {name: rope[name] for name in _YARN_OPTIONS}
        super().__init__(head_size, rotated, original, rope["rope_theta"], neox, rope["factor"], dtype, **options)

    def _compute_cos_sin_cache(self) -> Tensor:
        positions = torch.arange(self.context, dtype=torch.float32)
        angles = torch.outer(positions, self._compute_inv_freq(self.scaling_factor))
        return self.mscale * torch.cat([angles.cos(), angles.sin()], -1)


def rope_parameters(vllm_config: VllmConfig) -> dict[str, Any]:
    rope = vllm_config.model_config.hf_config.derived["rope_parameters"]
    kind = rope.get("rope_type")
    if kind not in _KEYS or (kind == "linear" and rope.get("factor", 0) < _NO_ROPE_FACTOR):
        refuse([f"derived.rope_parameters has the rope_type {kind}, which no export has."])
    if odd := sorted(rope.keys() ^ {"rope_type", "rope_theta", *_KEYS[kind]}):
        refuse([f"derived.rope_parameters.{name} is {'not known' if name in rope else 'missing'}." for name in odd])
    return rope


def build_rope(vllm_config: VllmConfig, head_size: int, rotated: int, neox: bool) -> nn.Module | None:
    """It turns the first `rotated` channels of a head: their two halves if `neox`, or else neighbouring pairs."""
    rope, context = rope_parameters(vllm_config), vllm_config.model_config.max_model_len
    if rope["rope_type"] == "linear":
        return None
    if rope["rope_type"] == "yarn":
        return Yarn(head_size, rotated, neox, rope, context)
    return get_rope(head_size, context, neox, rope | {"rope_dim": rotated})
