"""One sublayer as a model of its own, so that a large model can run a piece at a time."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from primus_hybrid.config import Config, ModelConfig
from primus_hybrid.convert.weights import Weights
from primus_hybrid.kernels import Documents
from primus_hybrid.model.loading import model_with_tensors
from primus_hybrid.shapes import ModelShape

Tensors = dict[str, Tensor]
"""A sublayer's tensors by their names in it."""
TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class Stream:
    """Some samples at one depth of a model."""

    values: Tensor
    """[rows, length, channels]"""
    starts: Tensor
    """[rows, length] bool on the host: true at each document's first token, and at each row's."""

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice) -> Self:
        return dataclasses.replace(self, values=self.values[rows], starts=self.starts[rows])

    def holding(self, values: Tensor) -> Self:
        return dataclasses.replace(self, values=values)

    @property
    def documents(self) -> Documents:
        return Documents(self.starts, self.values.device)

    @property
    def flat(self) -> Tensor:
        return self.values.flatten(0, 1)

    @property
    def is_first(self) -> Tensor:
        """[tokens], on the values' device."""
        return self.starts.flatten().to(self.values.device)

    @property
    def prominence(self) -> float:
        """The size of a typical first token over that of any other."""
        sizes, first = self.flat.norm(dim=-1), self.is_first
        return (sizes[first].median() / sizes[~first].median()).item()

    def parts(self) -> list[Self]:
        size = max(TOKENS_AT_ONCE // self.starts.shape[1], 1)
        return [self[at : at + size] for at in range(0, len(self), size)]


def single(model: ModelConfig, index: int) -> ModelConfig:
    """The settings of a model that has only this sublayer, and next to no vocabulary."""
    weights = Weights.shapes_only(model).rearranged([(model.pattern.trunk[index], index)], vocab_size=2)
    return dataclasses.replace(weights.model, hybrid_layer_pattern=weights.model.pattern.trunk)


def read_sublayer(weights: Weights, index: int) -> Tensors:
    prefix = f"layers.{index}."
    names = (name for name in ModelShape.from_model(weights.model).tensors() if name.startswith(prefix))
    return {name.removeprefix(prefix): weights.read(name).float() for name in names}


class StandaloneLayer:
    def __init__(self, model: ModelConfig, tensors: Tensors) -> None:
        """`model` is what `single` gives."""
        specs = ModelShape.from_model(model).tensors()

        def read(name: str) -> Tensor:
            own = name.removeprefix("layers.0.")
            return torch.zeros(specs[name].shape) if own == name else tensors[own]

        self.model, self._whole = model, model_with_tensors(Config(model=model), read, "fp32")
        self.device = self._whole.runtime.device
        self.module: Any = self._whole.chunks[0].decoder.layers[0]
        self.shape: Any = self._whole.shape.layers[0]
        self._slices = {it.name.removeprefix("layers.0."): it for it in self._whole.param_slices if "." in it.name}

    @property
    def tensors(self) -> Tensors:
        """Views of the weights: to change one changes the layer."""
        return {name: it.view(it.param) for name, it in self._slices.items()}

    def gradients(self) -> Tensors:
        return {name: it.view(it.param.grad) for name, it in self._slices.items() if it.param.grad is not None}

    def normed(self, stream: Stream) -> Stream:
        return stream.holding(self.module.norm(stream.values))

    def mixed(self, normed: Stream) -> Tensor:
        """[rows, length, hidden]: the layer's own result, before any multiplier."""
        results = [self.module.layer(part.flat[:, None], part.documents) for part in normed.parts()]
        return torch.cat(results).view_as(normed.values)

    def add(self, stream: Stream, mixed: Tensor) -> Stream:
        return stream.holding(stream.values + self.model.residual_multiplier * mixed)

    def __call__(self, stream: Stream) -> Stream:
        return self.add(stream, self.mixed(self.normed(stream)))

    def heads(self, normed: Stream) -> Tensor:
        """[tokens, channels]: what the output projection takes."""
        seen: list[Tensor] = []
        with self.module.layer.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0])):
            self.mixed(normed)
        return torch.cat(seen)
