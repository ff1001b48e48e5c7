"""Name tables: how each tensor of a foreign file is made from ours, in a form that can be read backwards."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import FEED_FORWARD
from primus_hybrid.convert.weights import Read, Weights
from primus_hybrid.shapes import ModelShape
from primus_hybrid.shapes.attention import AttentionShape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Rule:
    """A foreign tensor is ours joined by rows, then indexed, shifted and reshaped, in that order."""

    ours: Sequence[str]
    """Empty for a tensor of zeros."""
    index: Sequence[int] | None = None
    axis: int = 0
    shift: float = 0
    shape: tuple[int, ...] | None = None
    finish: Callable[[Tensor], Tensor] | None = None
    """A last step that has no inverse here. GGUF, which is never imported, alone uses it."""

    def make(self, weights: Weights) -> Tensor:
        import torch

        if not self.ours:
            zeros = weights.zeros(self.shape or ())
            return self.finish(zeros) if self.finish else zeros
        parts = [weights.read(name) for name in self.ours]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.index is not None:
            tensor = tensor.index_select(self.axis, torch.tensor(self.index, device=tensor.device))
        if self.shift:
            tensor = tensor + self.shift
        if self.shape:
            tensor = tensor.reshape(self.shape)
        return self.finish(tensor) if self.finish else tensor

    @property
    def needs_fp32(self) -> bool:
        """Small tensors whose rounding would show: decays, norms, biases, convolutions and routers."""
        is_vector = len(self.shape or ()) == 1
        return is_vector or any(name.endswith(("A_log", "bias", ".D", "norm", "conv", "router")) for name in self.ours)


Table = Mapping[str, str | Rule]
"""Their name to ours. A row whose tensor this layer lacks is passed over; `{}` stands for each expert."""


@dataclass(frozen=True)
class Naming:
    top: Table
    block_prefix: str
    layers: Mapping[str, Callable[[Any], Table]]
    """By pattern symbol, from the layer's shape to its table. Two symbols mean the second after the first."""
    paired: bool = True
    """Whether a block holds a mixer and a feed-forward layer, or one sublayer."""
    mtp: Table = dataclasses.field(default_factory=dict)
    """What an MTP block has besides its sublayers. These blocks are numbered on from the trunk's."""

    def rules(self, model: ModelConfig) -> dict[str, Rule]:
        shape = ModelShape.from_model(model)
        specs, tensors = shape.specs(), shape.tensors()
        rules = {}
        for their_prefix, our_prefix, table in self._tables(model, shape):
            for theirs, row in table.items():
                rule = Rule([row]) if isinstance(row, str) else row
                ours = [our_prefix + name for name in rule.ours]
                if all(name in specs or name in tensors for name in ours):
                    for expert in range(specs[ours[0]].experts if "{}" in theirs else 1):
                        named = [name.format(expert) for name in ours]
                        rules[their_prefix + theirs.format(expert)] = dataclasses.replace(rule, ours=named)
        return rules

    def _tables(self, model: ModelConfig, shape: ModelShape) -> Iterator[tuple[str, str, Table]]:
        yield "", "", self.top
        stacks = [("", model.pattern.trunk, shape.layers)]
        stacks += [(f"mtp.{depth}.", model.pattern.mtp, layers) for depth, layers in enumerate(shape.mtp_blocks)]
        block = -1
        for stack, symbols, layers in stacks:
            for index, (symbol, layer) in enumerate(zip(symbols, layers, strict=True)):
                if not (self.paired and symbol in FEED_FORWARD):
                    block += 1
                table = self.layers.get(symbols[index - 1 : index + 1]) or self.layers[symbol]
                yield self.block_prefix.format(block), f"{stack}layers.{index}.", table(layer)
            if stack:
                yield self.block_prefix.format(block), stack, self.mtp

    def read_backwards(self, model: ModelConfig, read_theirs: Read) -> Weights:
        """Our tensors, each put together from the foreign ones that hold a part of it."""
        import torch

        shapes = {name: spec.shape for name, spec in ModelShape.from_model(model).tensors().items()}
        holders = defaultdict(list)
        # Experts are read in turn, and may all lie in one foreign tensor.
        read_theirs = functools.lru_cache(1)(read_theirs)
        for theirs, rule in self.rules(model).items():
            for name in rule.ours:
                holders[name].append((theirs, rule))

        def read(name: str) -> Tensor:
            parts = holders[name]
            first = parts[0][1]
            rows = [shapes[ours][0] for ours in first.ours]
            whole = (sum(rows), *shapes[name][1:])
            if first.index is None:
                joined = read_theirs(parts[0][0]).reshape(whole)
            else:
                joined = torch.empty(whole)
                for theirs, rule in parts:
                    part = read_theirs(theirs).float()
                    part = part.reshape(-1, *whole[1:]) if rule.shape else part
                    joined.index_copy_(rule.axis, torch.tensor(rule.index), part)
            tensor = joined.split(rows)[first.ours.index(name)].float()
            return tensor - first.shift if first.shift else tensor

        return Weights(model, read)


def prefixed(prefix: str, table: Table) -> dict[str, str | Rule]:
    return {prefix + theirs: row for theirs, row in table.items()}


def interleaved_rows(groups: int, *sizes: int) -> list[int]:
    """From tensors of these sizes, joined by rows, to an order with each group's share of every tensor together."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
    return np.hstack([part.reshape(groups, -1) for part in parts]).flatten().tolist()


def gated_attention_rules(layer: AttentionShape) -> dict[str, Rule]:
    """Qwen's q, k and v. Its query projection holds the query, then the gate, of each head."""
    rows = attention_rows(layer.num_heads, layer.groups, layer.head_dim)
    width, fused = len(rows["q"]), sum(map(len, rows.values()))
    queries_then_gates = [*rows["q"], *range(fused, fused + width)]
    rows["q"] = [queries_then_gates[row] for row in interleaved_rows(layer.num_heads, width, width)]
    return {name: Rule(["qkv_proj", "g_proj"], index) for name, index in rows.items()}


def attention_rows(heads: int, groups: int, head_dim: int) -> dict[str, list[int]]:
    """The rows of q, k and v in Megatron's fused projection, which holds them group by group."""
    rows = np.arange((heads + 2 * groups) * head_dim).reshape(groups, -1, head_dim)
    parts = np.split(rows, [-2, -1], axis=1)
    return {name: part.flatten().tolist() for name, part in zip("qkv", parts, strict=True)}
