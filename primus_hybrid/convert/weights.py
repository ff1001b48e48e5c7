"""A model whose tensors are read one at a time, under the names of `ModelShape.tensors`.

Torch loads with the first tensor, so `validate` can work out an export's sizes without it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import BY_LAYER, Slot
from primus_hybrid.shapes import ModelShape

if TYPE_CHECKING:
    from torch import Tensor

Read = Callable[[str], "Tensor"]
Edit = Callable[[str, str, Read], "Tensor"]
"""From a layer's symbol, a tensor's name in that layer and a reader of the layer's old tensors, to the new tensor."""

_IN_LAYER = re.compile(r"((mtp\.\d+\.)?layers\.(\d+)\.)(.+)")


@dataclass(frozen=True)
class Weights:
    model: ModelConfig
    read: Read

    @classmethod
    def shapes_only(cls, model: ModelConfig) -> Weights:
        """Tensors on the meta device, to plan a file before anything is read."""
        specs = ModelShape.from_model(model).tensors()

        def read(name: str) -> Tensor:
            import torch

            return torch.empty(specs[name].shape, device="meta")

        return cls(model, read)

    def with_settings(self, **settings: Any) -> Weights:
        return Weights(self.model.with_settings(**settings), self.read)

    def edited(self, edit: Edit, **settings: Any) -> Weights:
        """Every tensor passes through `edit` when it is read. Those outside the layers have the symbol ''."""
        pattern = self.model.pattern

        def read(name: str) -> Tensor:
            match = _IN_LAYER.fullmatch(name)
            if not match:
                return edit("", name, self.read)
            prefix, in_mtp, index, leaf = match.groups()
            symbol = (pattern.mtp if in_mtp else pattern.trunk)[int(index)]
            return edit(symbol, leaf, lambda sibling: self.read(prefix + sibling))

        return Weights(self.model.with_settings(**settings), read)

    def rearranged(self, slots: list[Slot], **settings: Any) -> Weights:
        """A trunk of the given sublayers. One of zeros adds nothing to the residual stream."""
        pattern = dataclasses.replace(self.model.pattern, stages=("".join(symbol for symbol, _ in slots),))
        trunk, moved = self.model.pattern.trunk, dict[str, Any]()
        for setting, symbol in BY_LAYER.items():
            values = getattr(self.model, setting)
            if len(values) > 1:
                sources = [index for own, index in slots if own == symbol]
                kept = [0 if index is None else values[trunk[:index].count(symbol)] for index in sources]
                moved[setting] = kept + values[trunk.count(symbol) :]
        model = self.model.with_settings(hybrid_layer_pattern=str(pattern), **moved | settings)
        specs = ModelShape.from_model(model).tensors()

        def read(name: str) -> Tensor:
            match = _IN_LAYER.fullmatch(name)
            if not match or match[2]:
                return self.read(name)
            source = slots[int(match[3])][1]
            return self.zeros(specs[name].shape) if source is None else self.read(f"layers.{source}.{match[4]}")

        return Weights(model, read)

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return self.read("final_norm").new_zeros(shape)
