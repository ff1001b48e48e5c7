"""Grouped-query attention, and the paged attention that it shares with MLA."""

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear

from primus_hybrid_vllm import loading
from primus_hybrid_vllm.config import settings_of
from primus_hybrid_vllm.norms import NormAcrossHeads, rms_norm

PLAIN = {"bias": False, "return_bias": False}
"""The options of a linear layer that has no bias and returns one tensor."""


def pad_heads(x: Tensor, size: int) -> Tensor:
    """Zeros after each head's channels, which change no inner product."""
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))


class PagedAttention(nn.Module):
    """vLLM's attention for heads of any size. All tensors are [tokens, this rank's heads, channels]."""

    def __init__(self, vllm_config: VllmConfig, scale: float, window: int | None, prefix: str) -> None:
        super().__init__()
        s, ranks = settings_of(vllm_config), vllm_config.parallel_config.tensor_parallel_size
        self.size, self.kv_heads = s.cached_head_size, max(s.cached_heads // ranks, 1)
        self.attn = Attention(
            s.num_attention_heads // ranks,
            self.size,
            scale,
            self.kv_heads,
            cache_config=vllm_config.cache_config,
            per_layer_sliding_window=window,
            prefix=f"{prefix}.attn",
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        value_size = v.shape[-1]
        if k.shape[1] != self.kv_heads:
            k, v = k.repeat(1, self.kv_heads, 1), v.repeat(1, self.kv_heads, 1)
        q, k, v = (pad_heads(x, self.size).flatten(1) for x in (q, k, v))
        return self.attn(q, k, v).unflatten(-1, (-1, self.size))[..., :value_size]


class GroupedQueryAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, rope: nn.Module | None, prefix: str) -> None:
        super().__init__()
        s = settings_of(vllm_config)
        self.rope, self.size = rope, s.attention_head_size
        heads, groups = s.num_attention_heads, s.query_groups
        self.qkv_proj = QKVParallelLinear(
            s.hidden_size, self.size, heads, groups, s.add_qkv_bias, return_bias=False, prefix=f"{prefix}.qkv_proj"
        )
        self.widths = [count * self.size for count in (heads, groups, groups)]
        local_heads, local_groups = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.local_widths = [count * self.size for count in (local_heads, local_groups, local_groups)]
        self.has_norms, self.across_heads = s.qk_layernorm, s.qk_layernorm_across_heads
        if self.has_norms:
            self.q_norm, self.k_norm = (
                NormAcrossHeads(width, local, s.layernorm_epsilon) if self.across_heads else rms_norm(s, self.size)
                for width, local in zip(self.widths[:2], self.local_widths[:2], strict=True)
            )
        self.g_proj = None
        if s.attention_output_gate:
            self.g_proj = ColumnParallelLinear(s.hidden_size, self.widths[0], **PLAIN, prefix=f"{prefix}.g_proj")
        self.o_proj = RowParallelLinear(self.widths[0], s.hidden_size, **PLAIN, prefix=f"{prefix}.o_proj")
        self.attention = PagedAttention(vllm_config, s.attention_multiplier or self.size**-0.5, s.window(index), prefix)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.size))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).split(self.local_widths, -1)
        if self.has_norms and self.across_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        elif self.has_norms:
            q, k = self.q_norm(self._heads(q)).flatten(1), self.k_norm(self._heads(k)).flatten(1)
        if self.rope is not None:
            q, k = self.rope(positions, q, k)
        mixed = self.attention(self._heads(q), self._heads(k), self._heads(v)).flatten(1)
        return self.o_proj(mixed if self.g_proj is None else mixed * self.g_proj(x).sigmoid())

    def slots(self) -> loading.Slots:
        slots, qkv = loading.linear("o_proj", self.o_proj), self.qkv_proj
        for part, width in zip("qkv", self.widths, strict=True):
            slots[f"{part}_proj.weight"] = loading.into(qkv.weight, (width, qkv.input_size), part)
            if qkv.bias is not None:
                slots[f"{part}_proj.bias"] = loading.into(qkv.bias, [width], part)
        if self.has_norms:
            sizes = self.widths if self.across_heads else [self.size] * 2
            slots["q_norm.weight"] = loading.into(self.q_norm.weight, [sizes[0]])
            slots["k_norm.weight"] = loading.into(self.k_norm.weight, [sizes[1]])
        if self.g_proj is not None:
            slots |= loading.linear("g_proj", self.g_proj)
        return slots
