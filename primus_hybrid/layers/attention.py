"""The two softmax mixers: multi-head latent attention, and Megatron-Core's grouped-query attention."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from primus_hybrid.kernels import Documents
from primus_hybrid.kernels.logits import largest_logits
from primus_hybrid.layers.base import Layer, LayerContext
from primus_hybrid.layers.rope import Rope, mla_softmax_scale
from primus_hybrid.shapes import AttentionShape, MLAShape


class SoftmaxMixer(Layer):
    largest_logits: Tensor | None = None
    """[heads]. While it is set, each forward pass raises the entries of this rank's heads to its largest logits."""

    def softmax_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Documents) -> Tensor:
        # Of the two passes under recompute, one has gradients.
        if self.largest_logits is not None and torch.is_grad_enabled():
            by_rank = self.largest_logits.view(self.tp_group.size(), self.cp_group.size(), -1)
            by_rank[self.tp_group.rank(), self.cp_group.rank()].clamp_(min=largest_logits(q, k, scale, documents))
        return self.kernels.attention(q, k, v, scale, documents)

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """What to multiply the rows of whole tensors by, so that each head's logits change by its factor."""
        raise NotImplementedError


def _rows(*parts: tuple[Tensor, int]) -> Tensor:
    """The parts take turns. Each is its factors [turns, heads a turn], and the rows of a head."""
    return torch.cat([factors[..., None].expand(-1, -1, rows).flatten(1) for factors, rows in parts], 1).flatten()


class MLA(SoftmaxMixer):
    def __init__(self, shape: MLAShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.shape = shape
        self.rope = Rope(context.model, self.kernels, shape.rope_dim, adjacent_pairs=True)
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
        q, kv, *gate = self.project(self.in_proj, x, self.in_widths)
        if shape.q_rank:
            q = self.q_b_proj(self.kernels.rms_norm(self.whole_latent(q), self.q_a_norm, eps))[0]
        latent, shared_key = self.whole_latent(kv).split([shape.kv_rank, shape.rope_dim], -1)
        kv = self.kv_b_proj(self.kernels.rms_norm(latent, self.kv_a_norm, eps))[0]
        # Every context-parallel rank needs the one shared key at all positions, so each is sent a copy.
        shared_key = self.shared_by_heads(shared_key).repeat(1, 1, self.cp_group.size())
        shared_key = self.rope(self.to_heads(shared_key, documents)[:, :, None], documents)

        q = self.rope(self.to_heads(q, documents).unflatten(-1, (-1, shape.key_dim)), documents)
        k, v = self.to_heads(kv, documents).unflatten(-1, (q.shape[2], -1)).split([shape.nope_dim, shape.value_dim], -1)
        k = torch.cat([k, shared_key.expand(-1, -1, q.shape[2], -1)], -1)
        out = self.to_tokens(self.softmax_attention(q, k, v, self.scale, documents))
        if gate:
            out = (out.unflatten(-1, (-1, shape.value_dim)) * gate[0].sigmoid()[..., None]).flatten(-2)
        return self.o_proj(out)[0]

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """All heads share the rotated key, so the rotated query takes the whole factor."""
        if not all(
            weight.requires_grad for weight in (self.q_b_proj if self.shape.q_rank else self.in_proj).parameters()
        ):
            return {}  # The key alone could shrink to nothing, and the logit still stay above the threshold.
        shape, whole, root = self.shape, factors[:, None], factors[:, None].sqrt()
        return {
            "q_b_proj" if shape.q_rank else "q_proj": _rows((root, shape.nope_dim), (whole, shape.rope_dim)),
            "kv_b_proj": _rows((root, shape.nope_dim), (torch.ones_like(root), shape.value_dim)),
        }


class _CoreAttention(nn.Module):
    """Our kernel in the place of Megatron's, which builds the score matrix and knows neither documents nor CP."""

    def __init__(self, attend: Callable[[Tensor, Tensor, Tensor, Documents], Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Documents, **_: Any) -> Tensor:
        return self.attend(q, k, v, mask)


class GroupedQueryAttention(SoftmaxMixer):
    def __init__(self, shape: AttentionShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.head_dim, self.groups = shape.head_dim, shape.groups
        self.rope = Rope(context.model, self.kernels, shape.head_dim, adjacent_pairs=False)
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
        return self.to_tokens(self.softmax_attention(q, k, v, self.head_dim**-0.5, documents))

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        # Megatron hands the mask to the core attention untouched, and the documents are our mask.
        return self.attention(x, attention_mask=documents)[0]

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """A key that several heads share stays as it is."""
        query = factors.view(self.groups, -1)
        key = value = torch.ones_like(query[:, :1])
        if query.shape[1] == 1:
            query = key = query.sqrt()
        return {"qkv_proj": _rows(*((part, self.head_dim) for part in (query, key, value)))}
