"""The factors on each named tensor's learning rate: those of `lr_multipliers`, muP and `relative_lr`."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from primus_hybrid.compat.pinned import send
from primus_hybrid.config.proportions import at_base_width
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.optim.shard import OptimizerShard
from primus_hybrid.planning.frozen import rate_multipliers
from primus_hybrid.shapes import ModelShape, mup
from primus_hybrid.shapes.optimizer import OptimizerShape

SMALLEST_SCALE = 1e-3
"""Under `relative_lr`, a smaller tensor moves as if it had this root mean square, so that zeros can learn."""


def norms_of_parts(tensors: list[Tensor]) -> tuple[list[int], Tensor]:
    """The squared norms in fp64 of parts of the tensors, and to which tensor each part belongs."""
    # A CPU adds up a long fp32 vector too inexactly for layouts to agree, so it goes in parts.
    parts = [
        (index, part)
        for index, tensor in enumerate(tensors)
        for part in (tensor.view(-1).split(1 << 16) if tensor.is_cpu else [tensor])
    ]
    norms = torch._foreach_norm([part for _, part in parts])
    return [index for index, _ in parts], torch.stack(norms).double().square()


class LearningRateFactors:
    def __init__(self, model: ParallelModel) -> None:
        self._multipliers, self._device = rate_multipliers(model.config), model.runtime.device
        self._specs, self._places = model.specs, {name: place for place, name in enumerate(model.specs)}
        self._config = model.config
        self._base_specs = ModelShape.from_model(at_base_width(model.config.model)).tensors()
        self._scalings = {
            name: mup.scaling(spec, self._base_specs[name], model.config.model, OptimizerShape.of(model.config, spec))
            for name, spec in model.specs.items()
        }

    def scaling(self, name: str) -> mup.Scaling:
        return self._scalings[name]

    def multiplier(self, name: str) -> float:
        return self._multipliers.get(name, 1.0) * self._scalings[name].lr

    def uneven_muon_rates(self) -> dict[str, list[float]]:
        """Where muP gives a tensor's matrices different rates, each one's over the tensor's `multiplier`."""
        shared = {name: spec for name, spec in self._specs.items() if spec.interleaved}
        rates = {
            name: mup.muon_rates(spec, self._base_specs[name], self._config.model) for name, spec in shared.items()
        }
        return {name: [rate / own[0] for rate in own] for name, own in rates.items() if len(set(own)) > 1}

    def follow_the_weights(self, shards: list[OptimizerShard], weights: Iterable[tuple[str, Tensor]]) -> None:
        """Sets the factors of `relative_lr`. All ranks call it, and their `weights` hold each trained value once."""
        squares = torch.zeros(len(self._places), dtype=torch.float64, device=self._device)
        own = list(weights)
        if own:
            owners, parts = norms_of_parts([weight for _, weight in own])
            places = torch.tensor([self._places[own[owner][0]] for owner in owners])
            squares.index_add_(0, send(places, self._device), parts)
        dist.all_reduce(squares)
        sums = squares.tolist()
        for shard in shards:
            scale = math.sqrt(sums[self._places[shard.name]] / math.prod(self._specs[shard.name].shape))
            base_scale = scale / self._scalings[shard.name].size
            shard.factor = self.multiplier(shard.name) * max(base_scale, SMALLEST_SCALE)
