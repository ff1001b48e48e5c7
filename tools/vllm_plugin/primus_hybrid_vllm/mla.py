"""Multi-head latent attention: on vLLM's MLA kernels where they take its sizes, and on ordinary attention elsewhere."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding.common import yarn_get_mscale
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from primus_hybrid_vllm import loading
from primus_hybrid_vllm.attention import PLAIN, PagedAttention
from primus_hybrid_vllm.config import settings_of
from primus_hybrid_vllm.rope import rope_parameters
from primus_hybrid_vllm.settings import Settings

LATENT_EPSILON = 1e-6
"""transformers has no setting for it, so an export scales its latents to this one."""


def _latent_norm(s: Settings, rank: int) -> nn.Module:
    first = RMSNorm(rank, LATENT_EPSILON)
    return nn.Sequential(first, RMSNorm(rank, LATENT_EPSILON)) if s.mla_second_latent_norm else first


class AbsorbedAttention(nn.Module):
    """Attends to the latent itself, as one key and value head. `kv_b_proj` moves to the queries and the output."""

    def __init__(self, vllm_config: VllmConfig, scale: float, prefix: str) -> None:
        super().__init__()
        s, ranks = settings_of(vllm_config), vllm_config.parallel_config.tensor_parallel_size
        self.plain, self.rank = s.qk_head_dim, s.kv_lora_rank
        self.shape = (s.num_attention_heads * (self.plain + s.v_head_dim), self.rank)
        # No linear layer, whose weight vLLM may repack after loading.
        self.kv_b_proj = nn.Parameter(torch.empty(self.shape[0] // ranks, self.rank))
        set_weight_attrs(self.kv_b_proj, {"weight_loader": sharded_weight_loader(0)})
        self.attention = PagedAttention(vllm_config, scale, None, prefix)

    def forward(self, q: Tensor, latent: Tensor, shared_key: Tensor) -> Tensor:
        by_head = self.kv_b_proj.unflatten(0, (q.shape[1], -1))
        to_keys, to_values = by_head[:, : self.plain], by_head[:, self.plain :]
        absorbed = torch.einsum("thd,hdr->thr", q[..., : self.plain], to_keys)
        key = torch.cat([latent, shared_key], -1)[:, None]
        mixed = self.attention(torch.cat([absorbed, q[..., self.plain :]], -1), key, key)
        return torch.einsum("thr,hdr->thd", mixed[..., : self.rank], to_values)

    def slots(self) -> loading.Slots:
        return {"kv_b_proj.weight": loading.into(self.kv_b_proj, self.shape)}


class KernelAttention(nn.Module):
    """vLLM's MLA, which caches the latent only once and expands it for a prefill."""

    def __init__(self, vllm_config: VllmConfig, scale: float, prefix: str) -> None:
        super().__init__()
        s, ranks = settings_of(vllm_config), vllm_config.parallel_config.tensor_parallel_size
        self.value_size, rows = s.v_head_dim, s.num_attention_heads * (s.qk_head_dim + s.v_head_dim)
        self.kv_b_proj = ColumnParallelLinear(s.kv_lora_rank, rows, bias=False, prefix=f"{prefix}.kv_b_proj")
        self.attn = MLAAttention(
            num_heads=s.num_attention_heads // ranks,
            scale=scale,
            qk_nope_head_dim=s.qk_head_dim,
            qk_rope_head_dim=s.qk_pos_emb_head_dim,
            v_head_dim=s.v_head_dim,
            q_lora_rank=s.q_lora_rank,
            kv_lora_rank=s.kv_lora_rank,
            kv_b_proj=self.kv_b_proj,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.attn",
        )

    def forward(self, q: Tensor, latent: Tensor, shared_key: Tensor) -> Tensor:
        mixed = self.attn(q, latent, shared_key[:, None], output_shape=(q.shape[0], q.shape[1] * self.value_size))
        return mixed.unflatten(-1, (-1, self.value_size))

    def slots(self) -> loading.Slots:
        return loading.linear("kv_b_proj", self.kv_b_proj)


class LatentAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, rope: nn.Module | None, prefix: str) -> None:
        super().__init__()
        s = settings_of(vllm_config)
        self.rope, self.rank, self.plain, self.rotated = rope, s.kv_lora_rank, s.qk_head_dim, s.qk_pos_emb_head_dim
        hidden, heads, query_size = s.hidden_size, s.num_attention_heads, self.plain + self.rotated
        self.has_query_rank = s.q_lora_rank is not None
        if s.q_lora_rank is not None:
            self.q_a_proj = ReplicatedLinear(hidden, s.q_lora_rank, **PLAIN, prefix=f"{prefix}.q_a_proj")
            self.q_a_layernorm = _latent_norm(s, s.q_lora_rank)
        self.q_proj = ColumnParallelLinear(
            s.q_lora_rank or hidden, heads * query_size, **PLAIN, prefix=f"{prefix}.q_proj"
        )
        self.kv_a_proj = ReplicatedLinear(hidden, s.latent_size, **PLAIN, prefix=f"{prefix}.kv_a_proj")
        self.kv_a_layernorm = _latent_norm(s, self.rank)
        self.g_proj = None
        if s.mla_output_gate:
            self.g_proj = ColumnParallelLinear(hidden, heads, **PLAIN, prefix=f"{prefix}.g_proj")
        self.o_proj = RowParallelLinear(heads * s.v_head_dim, hidden, **PLAIN, prefix=f"{prefix}.o_proj")
        scale, scaling = query_size**-0.5, rope_parameters(vllm_config)
        if scaling.get("mscale_all_dim"):
            scale *= yarn_get_mscale(scaling["factor"], scaling["mscale_all_dim"]) ** 2
        self.core = (KernelAttention if s.uses_mla_kernels else AbsorbedAttention)(vllm_config, scale, prefix)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        q = self.q_proj(self.q_a_layernorm(self.q_a_proj(x)) if self.has_query_rank else x)
        q = q.unflatten(-1, (-1, self.plain + self.rotated))
        latent, shared_key = self.kv_a_proj(x).split([self.rank, self.rotated], -1)
        if self.rope is not None:
            rotated = q[..., self.plain :].flatten(1).contiguous()
            rotated, shared_key = self.rope(positions, rotated, shared_key.contiguous())
            q = torch.cat([q[..., : self.plain], rotated.unflatten(-1, (-1, self.rotated))], -1)
        mixed = self.core(q, self.kv_a_layernorm(latent.contiguous()), shared_key)
        if self.g_proj is not None:
            mixed = mixed * self.g_proj(x).sigmoid()[..., None]
        return self.o_proj(mixed.flatten(1))

    def slots(self) -> loading.Slots:
        slots = self.core.slots() | loading.linear("o_proj", self.o_proj)
        slots |= loading.linear("kv_a_proj_with_mqa", self.kv_a_proj)
        slots |= loading.norm("kv_a_layernorm", self.kv_a_layernorm)
        slots |= loading.linear("q_b_proj" if self.has_query_rank else "q_proj", self.q_proj)
        if self.has_query_rank:
            slots |= loading.linear("q_a_proj", self.q_a_proj) | loading.norm("q_a_layernorm", self.q_a_layernorm)
        if self.g_proj is not None:
            slots |= loading.linear("g_proj", self.g_proj)
        return slots
