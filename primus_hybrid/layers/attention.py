"""The two softmax mixers: multi-head latent attention, and Megatron-Core's grouped-query attention."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from primus_hybrid.kernels import Documents
from primus_hybrid.layers.base import Layer, LayerContext
from primus_hybrid.layers.rope import Rope, mla_softmax_scale
from primus_hybrid.shapes import AttentionShape, MLAShape


class MLA(Layer):
    def __init__(self, shape: MLAShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.shape = shape
        self.rope = Rope(context.model, shape.rope_dim, adjacent_pairs=True)
        self.scale = mla_softmax_scale(context.model)
        inputs = ["q_a_proj" if shape.q_rank else "q_proj", "kv_a_proj", *(["g_proj"] if shape.gate else [])]
        self.in_widths = self.widths(*inputs)
        self.in_proj = self.column(*inputs)
        if shape.q_rank:
            self.q_a_norm = self.parameter("q_a_norm")
            self.q_b_proj = self.column("q_b_proj", from_latent=True)
        self.kv_a_norm = self.parameter("kv_a_norm")
        self.kv_b_proj = self.column("kv_b_proj", from_latent=True)
        self.o_proj = self.row("o_proj")

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        shape, eps = self.shape, self.context.model.mla_layernorm_epsilon
        q, kv, *gate = self.in_proj(x)[0].split(self.in_widths, -1)
        if shape.q_rank:
            q = self.q_b_proj(self.kernels.rms_norm(self.whole_latent(q), self.q_a_norm, eps))[0]
        latent, shared_key = self.whole_latent(kv).split([shape.kv_rank, shape.rope_dim], -1)
        kv = self.kv_b_proj(self.kernels.rms_norm(latent, self.kv_a_norm, eps))[0]
        # Every context-parallel rank needs the one shared key at all positions, so each is sent a copy.
        shared_key = self.shared_by_heads(shared_key).repeat(1, 1, self.cp_group.size())
        shared_key = self.rope(self.to_heads(shared_key, documents)[:, :, None], documents)

        q = self.to_heads(q, documents).unflatten(-1, (-1, shape.key_dim))
        if self.rope.enabled:
            plain, rotated = q.split([shape.nope_dim, shape.rope_dim], -1)
            q = torch.cat([plain, self.rope(rotated, documents)], -1)
        k, v = self.to_heads(kv, documents).unflatten(-1, (q.shape[2], -1)).split([shape.nope_dim, shape.value_dim], -1)
        k = torch.cat([k, shared_key.expand(-1, -1, q.shape[2], -1)], -1)
        out = self.to_tokens(self.kernels.attention(q, k, v, self.scale, documents))
        if gate:
            out = (out.unflatten(-1, (-1, shape.value_dim)) * gate[0].sigmoid()[..., None]).flatten(-2)
        return self.o_proj(out)[0]


class _CoreAttention(nn.Module):
    """Our kernel in the place of Megatron's, which builds the score matrix and knows neither documents nor CP."""

    def __init__(self, attend: Callable[[Tensor, Tensor, Tensor, Documents], Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Documents, **_: Any) -> Tensor:
        return self.attend(q, k, v, mask)


class GroupedQueryAttention(Layer):
    def __init__(self, shape: AttentionShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.head_dim = shape.head_dim
        self.rope = Rope(context.model, shape.head_dim, adjacent_pairs=False)
        submodules = SelfAttentionSubmodules(
            linear_qkv=lambda *args, **kwargs: self.column("qkv_proj"),
            core_attention=lambda **kwargs: _CoreAttention(self.attend),
            linear_proj=lambda *args, **kwargs: self.row("o_proj"),
        )
        self.attention = SelfAttention(
            self.config, submodules, context.layer_number, AttnMaskType.causal, pg_collection=context.groups
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
        q, k, v = (self.to_heads(x.flatten(2), documents).unflatten(-1, (-1, self.head_dim)) for x in (q, k, v))
        q, k = self.rope(q, documents), self.rope(k, documents)
        return self.to_tokens(self.kernels.attention(q, k, v, self.head_dim**-0.5, documents))

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        # Megatron hands the mask to the core attention untouched, and the documents are our mask.
        return self.attention(x, attention_mask=documents)[0]
