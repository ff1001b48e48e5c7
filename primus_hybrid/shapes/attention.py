"""Shapes of MLA and grouped-query attention."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import (
    Activations,
    LayerShape,
    Role,
    TensorSpec,
    Traffic,
    Workload,
    norm_specs,
    output_spec,
    rows_spec,
)


def _angles(work: Workload, rotated: int) -> float:
    """Bytes of unfused RoPE's fp32 sines and cosines, for q and for k. Every rank has those of the whole sequence."""
    return work.rows * work.seq_length * 2 * rotated * 4 if "rope" in work.unfused else 0


class SoftmaxShape(LayerShape):
    """TP must divide its heads. Context-parallel ranks beyond them share the queries."""

    def head_sets(self, tp: int, cp: int) -> int:
        """Into how many sets the context-parallel ranks split this rank's heads."""
        (heads,) = self.heads().values()
        return math.gcd(heads // tp, cp)

    def turns(self, work: Workload) -> int:
        """Ranks that hold the keys and values of the same heads."""
        return work.cp // self.head_sets(work.tp, work.cp)

    def by_blocks(self, work: Workload, width: int, copies: int, window: int = 0) -> Activations:
        """What sharing the queries adds at most, which is on one long document.

        `width` is that of the kernel's inputs, and `copies` counts those of k and v that it takes as copies.
        """
        turns = self.turns(work)
        if turns == 1:
            return Activations(0)
        # How many times its own tokens a rank's two blocks of queries look at.
        seen = min(turns + 0.5, 1 + 2 * (window or math.inf) * turns / work.cp / work.tokens)
        # A CPU's kernel also has a query and a result for every key.
        kept = (2 - copies) * (turns - 1) + (copies + (0 if work.gpu else 2)) * (seen - 1)
        return Activations(work.bytes(kept * width), work.bytes((2 * turns - 3.5) * width))


@dataclass(frozen=True)
class MLAShape(SoftmaxShape):
    """Rows of `q_proj` and `q_b_proj` are [plain, rotated] a head, those of `kv_b_proj` [key, value] a head, and
    those of `kv_a_proj` [latent, shared rotated key]. RoPE rotates adjacent pairs."""

    hidden: int
    num_heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    gate: bool
    second_norm: bool = False
    layer_norm: bool = False

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(
            model.hidden_size,
            model.num_attention_heads,
            model.q_lora_rank,
            model.kv_lora_rank,
            model.qk_head_dim,
            model.qk_pos_emb_head_dim,
            model.v_head_dim,
            model.mla_output_gate,
            model.mla_second_latent_norm,
            model.has_layer_norms,
        )

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    def latent_norms(self, latent: Literal["q", "kv"]) -> tuple[str, ...]:
        """The norms that this latent passes, in order."""
        first, second = f"{latent}_a_norm", f"{latent}_b_norm"
        return (first, second) if self.second_norm else (first,)

    def _norm_specs(self, latent: Literal["q", "kv"], rank: int) -> dict[str, TensorSpec]:
        specs: dict[str, TensorSpec] = {}
        for name in self.latent_norms(latent):
            specs |= norm_specs(name, rank, self.layer_norm)
        return specs

    @property
    def _normed(self) -> int:
        """Channels that the latents' norms take, all told."""
        return ((self.q_rank or 0) + self.kv_rank) * len(self.latent_norms("kv"))

    def tensors(self) -> dict[str, TensorSpec]:
        queries = self.num_heads * self.key_dim
        if self.q_rank:
            tensors = {
                "q_a_proj": TensorSpec((self.q_rank, self.hidden)),
                **self._norm_specs("q", self.q_rank),
                "q_b_proj": TensorSpec((queries, self.q_rank)),
            }
        else:
            tensors = {"q_proj": TensorSpec((queries, self.hidden))}
        if self.gate:
            tensors["g_proj"] = rows_spec(self.num_heads, self.hidden)
        latent, head = (self.kv_rank, self.rope_dim), (self.nope_dim, self.value_dim)
        return tensors | {
            "kv_a_proj": TensorSpec((sum(latent), self.hidden), interleaved=latent, role=("hidden", "output")),
            **self._norm_specs("kv", self.kv_rank),
            "kv_b_proj": TensorSpec((self.num_heads * sum(head), self.kv_rank), interleaved=head),
            "o_proj": output_spec(self.hidden, self.num_heads * self.value_dim),
        }

    def heads(self) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}

    def mixing_flops(self, seq_length: int) -> float:
        return self.num_heads * (self.key_dim + self.value_dim) * (seq_length + 1) / 2

    def fp8_saving(self) -> int:
        return -self.num_heads * self.value_dim

    def traffic(self, work: Workload) -> Traffic:
        """RoPE, the copies that join and pad q, k and v, and the latents' norms."""
        attended = self.num_heads * max(self.key_dim, self.value_dim)
        gate = 8 * self.num_heads * self.value_dim if self.gate else 0
        return Traffic(work.bytes(14 * attended + gate + 5 * self._normed * work.tp))

    def activations(self, work: Workload) -> Activations:
        heads, latents = self.num_heads, (self.q_rank or 0) + self.kv_rank
        # The kernel takes q, k and v at one width and keeps them with its output. Latents are whole on every rank.
        attended = 4 * heads * max(self.key_dim, self.value_dim)
        gate = heads * self.value_dim if self.gate else 0
        kept = attended + gate + (self._normed + latents + self.rope_dim) * work.tp
        more = self.by_blocks(work, attended // 4, copies=self.value_dim != self.key_dim)
        if work.gpu:
            # The output projection reads the kernel's own output, unless that is padded or on another rank.
            copied = heads * self.value_dim if self.value_dim < self.key_dim or work.cp > 1 else 0
            held = work.bytes(kept + copied, fp32=heads) + _angles(work, self.rope_dim)
            return more + Activations(held, work.bytes(1.5 * attended))
        queries = heads * self.key_dim if work.tp == 1 and not self.q_rank else 0
        return more + Activations(work.bytes(kept + queries + heads * self.value_dim), work.bytes(attended * 3 / 4))


@dataclass(frozen=True)
class AttentionShape(SoftmaxShape):
    """Rows of `qkv_proj` and `qkv_bias` are in Megatron's order: for each group its query heads, its key and its value.
    RoPE rotates a head's first channels, and pairs each with the one half as many places on."""

    hidden: int
    num_heads: int
    groups: int
    head_dim: int
    bias: bool = False
    gate: bool = False
    norm: Literal["head", "all"] | None = None
    """What one norm of the queries, or of the keys, takes."""
    fp32_norm: bool = False
    unrotated: int = 0
    window: int = 0
    layer_norm: bool = False

    @classmethod
    def from_model(cls, model: ModelConfig, index: int = 0) -> Self:
        """`index` counts the `*` layers of the pattern."""
        heads, windows = model.num_attention_heads, model.attention_windows or [0]
        head_dim = model.kv_channels or model.hidden_size // heads
        return cls(
            model.hidden_size,
            heads,
            model.num_query_groups or heads,
            head_dim,
            model.add_qkv_bias,
            model.attention_output_gate,
            "all" if model.qk_layernorm_across_heads else "head" if model.qk_layernorm else None,
            model.layernorm_zero_centered_gamma,
            head_dim - int(head_dim * model.rotary_percent),
            windows[index % len(windows)],
            model.qk_layernorm and model.has_layer_norms,
        )

    @property
    def group_rows(self) -> tuple[int, int, int]:
        return self.num_heads // self.groups * self.head_dim, self.head_dim, self.head_dim

    def tensors(self) -> dict[str, TensorSpec]:
        rows, width = self.groups * sum(self.group_rows), self.num_heads * self.head_dim
        tensors = {"qkv_proj": TensorSpec((rows, self.hidden), interleaved=self.group_rows)}
        if self.bias:
            tensors["qkv_bias"] = TensorSpec((rows,), init="zeros")
        if self.gate:
            tensors["g_proj"] = TensorSpec((width, self.hidden))
        for name, heads in (("q_norm", self.num_heads), ("k_norm", self.groups)) if self.norm else ():
            size, split = (heads * self.head_dim, 0) if self.norm == "all" else (self.head_dim, None)
            role: Role = "input" if self.norm == "all" else "fixed"
            tensors |= norm_specs(name, size, self.layer_norm, split, self.fp32_norm, role)
        return tensors | {"o_proj": output_spec(self.hidden, width)}

    def heads(self) -> dict[str, int]:
        return {"num_query_groups": self.groups}

    def mixing_flops(self, seq_length: int) -> float:
        seen = min(self.window or seq_length, seq_length)
        return self.num_heads * self.head_dim * seen * (2 - (seen - 1) / seq_length)

    def fp8_saving(self) -> int:
        return self.num_heads * self.head_dim * (1 if self.gate else -1)

    def traffic(self, work: Workload) -> Traffic:
        """RoPE, and the copies that split the projection and give each head its keys and values."""
        width, keys = self.num_heads * self.head_dim, self.groups * self.head_dim
        gate, norms = 14 * width if self.gate else 0, 7 * (width + keys) if self.norm else 0
        return Traffic(work.bytes(12 * width + 16 * keys + gate + norms))

    def activations(self, work: Workload) -> Activations:
        width, keys = self.num_heads * self.head_dim, self.groups * self.head_dim
        # The gate keeps its sigmoid, and the output projection their product. The norms keep their inputs.
        options: float = (2 * width if self.gate else 0) + (width + keys if self.norm else 0)
        more = self.by_blocks(work, width, 2 if keys < width else 0, self.window)
        if work.gpu:
            kept = work.bytes((5 if work.cp > 1 else 4) * width + options, fp32=self.num_heads)
            return more + Activations(kept + _angles(work, self.head_dim - self.unrotated), work.bytes(6 * width))
        if 0 < self.window < work.seq_length:  # Each key and value twice, and the mask, which all heads share.
            options += 2 * width + 2 * self.window * work.tp * work.cp
        return more + Activations(work.bytes(5 * width + options), work.bytes(3 * width))
