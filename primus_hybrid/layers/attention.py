"""The two softmax mixers: multi-head latent attention, and grouped-query attention."""

from collections.abc import Sequence
from typing import Literal, cast

import torch
from torch import Tensor

from primus_hybrid.compat.megatron import await_weights
from primus_hybrid.kernels import Documents
from primus_hybrid.kernels.logits import largest_logits
from primus_hybrid.layers.base import Layer, LayerContext
from primus_hybrid.layers.norms import normalise
from primus_hybrid.layers.query_blocks import QueryBlocks
from primus_hybrid.layers.rope import Rope, mla_softmax_scale
from primus_hybrid.shapes import AttentionShape, MLAShape


class SoftmaxMixer(Layer):
    """What MLA and attention share.

    With more context-parallel ranks than can divide its heads, the ranks split the queries too (`splits_queries`).
    `to_heads` then leaves each rank its own tokens, and `QueryBlocks` does the exchange.
    """

    window = 0
    scale: float
    rope: Rope
    largest_logits: Tensor | None = None
    """[heads]. While it is set, each forward pass raises the entries of this rank's heads to its largest logits."""

    def __init__(self, shape: MLAShape | AttentionShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.head_sets = shape.head_sets(self.tp_group.size(), self.cp_group.size())
        self.head_ranks = 1 if self.splits_queries else self.head_sets

    @property
    def splits_queries(self) -> bool:
        return self.head_sets < self.cp_group.size() and not self.is_decoding

    def to_heads(self, x: Tensor, documents: Documents, widths: Sequence[int] | None = None) -> Tensor:
        return x.transpose(0, 1) if self.splits_queries else super().to_heads(x, documents, widths)

    def rotated(self, x: Tensor, documents: Documents) -> Tensor:
        cp = self.cp_group
        own = documents.positions_in_share(cp.rank(), cp.size()) if self.splits_queries else documents
        return self.rope(x, own, documents.position_limit)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
        # Of the two passes under recompute, one has gradients.
        if self.largest_logits is not None and torch.is_grad_enabled():
            by_rank = self.largest_logits.view(self.tp_group.size(), self.head_sets, -1)
            own = by_rank[self.tp_group.rank(), self.cp_group.rank() % self.head_sets]
            own.clamp_(min=largest_logits(q, k, self.scale, documents, self.window))
        return self.kernels.attention(q, k, v, self.scale, documents, self.window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
        """From heads as `to_heads` gives them to [own tokens, 1, channels]."""
        if self.splits_queries:
            blocks = QueryBlocks(self.cp_group, self.head_sets, q.shape[1])
            return blocks.attend(self._attend, q, k, v, documents, self.window)
        return self.to_tokens(self._attend(q, k, v, documents))

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """What to multiply the rows of whole tensors by, so that each head's logits change by its factor."""
        raise NotImplementedError


def _rows(*parts: tuple[Tensor, int]) -> Tensor:
    """One factor for each row of a matrix whose parts are interleaved by group.

    Each part is its factors [groups, heads per group], and the number of rows of one head.
    """
    return torch.cat([factors[..., None].expand(-1, -1, rows).flatten(1) for factors, rows in parts], 1).flatten()


class MLA(SoftmaxMixer):
    cacheable = True

    def __init__(self, shape: MLAShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.shape = shape
        self.rope = Rope(context.model, self.kernels, shape.rope_dim, adjacent_pairs=True)
        self.scale = mla_softmax_scale(context.model)
        inputs = ["q_a_proj" if shape.q_rank else "q_proj", "kv_a_proj", *(["g_proj"] if shape.gate else [])]
        self.in_widths = self.widths(*inputs)
        self.in_proj = self.column(*inputs)
        if shape.q_rank:
            for name in shape.latent_norms("q"):
                self.add_norm(name)
            self.q_b_proj = self.column("q_b_proj", from_latent=True)
        for name in shape.latent_norms("kv"):
            self.add_norm(name)
        self.kv_b_proj = self.column("kv_b_proj", from_latent=True)
        self.o_proj = self.row("o_proj")

    def _normed(self, x: Tensor, latent: Literal["q", "kv"]) -> Tensor:
        for name in self.shape.latent_norms(latent):
            x = normalise(self.kernels, x, *self.norm_tensors(name), self.context.model.mla_layernorm_epsilon)
        return x

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        shape = self.shape
        q, kv, *gate = self.project(self.in_proj, x, self.in_widths)
        if shape.q_rank:
            q = self.q_b_proj(self._normed(self.whole_latent(q), "q"))[0]
        latent, shared_key = self.whole_latent(kv).split([shape.kv_rank, shape.rope_dim], -1)
        kv = self._normed(latent, "kv")
        if not self.is_decoding:
            kv = self.kv_b_proj(kv)[0]
        # Every context-parallel rank needs the one shared key at all positions, so each is sent a copy.
        shared_key = self.shared_by_heads(shared_key).repeat(1, 1, self.head_ranks)
        shared_key = self.rotated(self.to_heads(shared_key, documents)[:, :, None], documents)

        q = self.rotated(self.to_heads(q, documents).unflatten(-1, (-1, shape.key_dim)), documents)
        attend = self._attend_to_latent if self.is_decoding else self._attend_to_heads
        out = attend(q, self.to_heads(kv, documents), shared_key, documents)
        if gate:
            out = (out.unflatten(-1, (-1, shape.value_dim)) * gate[0].sigmoid()[..., None]).flatten(-2)
        return self.o_proj(out)[0]

    def _attend_to_heads(self, q: Tensor, kv: Tensor, shared_key: Tensor, documents: Documents) -> Tensor:
        k, v = kv.unflatten(-1, (q.shape[2], -1)).split([self.shape.nope_dim, self.shape.value_dim], -1)
        k = torch.cat([k, shared_key.expand(-1, -1, q.shape[2], -1)], -1)
        return self.attend(q, k, v, documents)

    def _attend_to_latent(self, q: Tensor, latent: Tensor, shared_key: Tensor, documents: Documents) -> Tensor:
        """Weight absorption: `kv_b_proj` acts on the queries and the outputs, so the cache holds only the latent."""
        shape = self.shape
        await_weights(self.kv_b_proj)
        by_head = cast(Tensor, self.kv_b_proj.weight).unflatten(0, (q.shape[2], -1))
        to_key, to_value = by_head.split([shape.nope_dim, shape.value_dim], 1)
        plain, rotated = q.split([shape.nope_dim, shape.rope_dim], -1)
        q = torch.cat([torch.einsum("bshk,hkr->bshr", plain, to_key), rotated], -1)
        key = torch.cat([latent[:, :, None], shared_key], -1)
        mixed = self.kernels.attention(q, key, key, self.scale, documents)[..., : shape.kv_rank]
        return self.to_tokens(torch.einsum("bshr,hvr->bshv", mixed, to_value))

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """All heads share the rotated key, so the rotated query takes the whole factor."""
        query_proj = self.q_b_proj if self.shape.q_rank else self.in_proj
        if not all(weight.requires_grad for weight in query_proj.parameters()):
            return {}  # The key alone could shrink to nothing, and the logit still stay above the threshold.
        shape, whole, root = self.shape, factors[:, None], factors[:, None].sqrt()
        return {
            "q_b_proj" if shape.q_rank else "q_proj": _rows((root, shape.nope_dim), (whole, shape.rope_dim)),
            "kv_b_proj": _rows((root, shape.nope_dim), (torch.ones_like(root), shape.value_dim)),
        }


class GroupedQueryAttention(SoftmaxMixer):
    cacheable = True

    def __init__(self, shape: AttentionShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.shape, self.window = shape, shape.window
        self.scale = context.model.attention_multiplier or shape.head_dim**-0.5
        self.rope = Rope(context.model, self.kernels, shape.head_dim - shape.unrotated, adjacent_pairs=False)
        inputs = ["qkv_proj", *(["g_proj"] if shape.gate else [])]
        self.in_widths = self.widths(*inputs)
        self.in_proj = self.column(*inputs)
        self.qkv_bias = self.parameter("qkv_bias") if shape.bias else None
        if shape.norm:
            self.add_norm("q_norm")
            self.add_norm("k_norm")
        self.o_proj = self.row("o_proj")

    def _heads(self, x: Tensor, documents: Documents, norm: str | None = None) -> Tensor:
        """[own tokens, 1, groups, channels] to [rows, length, own heads, a head's channels]."""
        x, head, eps = x.flatten(2), (-1, self.shape.head_dim), self.config.layernorm_epsilon
        if norm and self.shape.norm == "all":
            weight, bias = self.norm_tensors(norm)
            x = self.norm_across_ranks(x, weight, eps, bias)
        elif norm and self.shape.norm == "head":
            weight, bias = self.norm_tensors(norm, by_head=True)
            x = normalise(self.kernels, x.unflatten(-1, head), weight, bias, eps).flatten(2)
        return self.to_heads(x, documents).unflatten(-1, head)

    def rotated(self, x: Tensor, documents: Documents) -> Tensor:
        # The kernel rotates the last channels. Scores do not depend on an order that queries and keys agree on.
        return super().rotated(x.roll(self.shape.unrotated, -1) if self.shape.unrotated else x, documents)

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        qkv, *gate = self.project(self.in_proj, x, self.in_widths) if self.shape.gate else self.in_proj(x)[:1]
        if self.qkv_bias is not None:
            qkv = qkv + self.qkv_bias
        q, k, v = qkv.unflatten(-1, (-1, sum(self.shape.group_rows))).split(self.shape.group_rows, -1)
        q = self.rotated(self._heads(q, documents, "q_norm"), documents)
        k = self.rotated(self._heads(k, documents, "k_norm"), documents)
        out = self.attend(q, k, self._heads(v, documents), documents)
        return self.o_proj(out * gate[0].sigmoid() if gate else out)[0]

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """A key that several heads share stays as it is. A norm of queries and keys would undo any factor."""
        if self.shape.norm:
            return {}
        query = factors.view(self.shape.groups, -1)
        key = value = torch.ones_like(query[:, :1])
        if query.shape[1] == 1:
            query = key = query.sqrt()
        rows = _rows(*((part, self.shape.head_dim) for part in (query, key, value)))
        return {"qkv_proj": rows} | ({"qkv_bias": rows} if self.shape.bias else {})
