"""Loads an export's tensors, each of which must be there, be known and have the shape that the config implies.

vLLM's own check passes over a missing matrix, and its loaders cut off what is too large.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from primus_hybrid_vllm.config import refuse


@dataclass(frozen=True)
class Slot:
    """Where a tensor of the export goes."""

    shape: tuple[int, ...]
    """In the file, for all ranks together."""
    load: Callable[[Tensor], Any]


Slots = dict[str, Slot]


def into(parameter: Any, shape: Iterable[int], *part: Any) -> Slot:
    """By the parameter's own loader, which takes this rank's share. `part` names a part of a fused parameter."""
    loader = getattr(parameter, "weight_loader", default_weight_loader)
    return Slot(tuple(shape), lambda tensor: loader(parameter, tensor, *part))


def linear(name: str, layer: Any) -> Slots:
    slots = {f"{name}.weight": into(layer.weight, (layer.output_size, layer.input_size))}
    if layer.bias is not None:
        slots[f"{name}.bias"] = into(layer.bias, [layer.output_size])
    return slots


def fused(names: Iterable[str], layer: Any) -> Slots:
    """The parts of a `MergedColumnParallelLinear`."""
    parts = enumerate(zip(names, layer.output_sizes, strict=True))
    return {f"{name}.weight": into(layer.weight, (rows, layer.input_size), part) for part, (name, rows) in parts}


def norm(name: str, layer: nn.Module) -> Slots:
    """The scales of any number of norms in a row, which each rank holds in full."""
    return {f"{name}.{own}": into(scale, scale.shape) for own, scale in layer.named_parameters()}


def prefixed(prefix: str, slots: Slots) -> Slots:
    return {f"{prefix}.{name}": slot for name, slot in slots.items()}


def load(slots: Mapping[str, Slot], tensors: Iterable[tuple[str, Tensor]], needs_all: bool) -> None:
    missing = set(slots) if needs_all else set()
    for name, tensor in tensors:
        if name not in slots:
            refuse([f"The tensor {name} has no place in the model that config.json describes."])
        if tuple(tensor.shape) != slots[name].shape:
            refuse([f"The tensor {name} is {tuple(tensor.shape)}, but config.json calls for {slots[name].shape}."])
        slots[name].load(tensor)
        missing.discard(name)
    if missing:
        others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        refuse([f"The tensor {min(missing)} is missing{others}."])
