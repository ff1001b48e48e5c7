"""Which tensors a run leaves as they are, and which have a rate of their own."""

import math
import re
from fnmatch import fnmatchcase
from functools import cache

from primus_hybrid.config import Config
from primus_hybrid.config.keys import nearest
from primus_hybrid.config.kinds import kind_of
from primus_hybrid.errors import UserError
from primus_hybrid.planning.teacher import aligned_layers
from primus_hybrid.shapes import ModelShape

_IN_A_LAYER = re.compile(r"(?:mtp\.(\d+)\.)?layers\.(\d+)\.(.+)")


@cache
def _by_kind(shape: ModelShape) -> dict[str, str]:
    """The second name of each tensor that is in a layer, such as `gdn.q_proj` for `layers.2.q_proj`."""
    names = {}
    for match in filter(None, map(_IN_A_LAYER.fullmatch, shape.tensors())):
        layers = shape.mtp_blocks[int(match[1])] if match[1] else shape.layers
        names[match[0]] = f"{kind_of(layers[int(match[2])]).name.lower()}.{match[3]}"
    return names


@cache
def matching(shape: ModelShape, pattern: str, setting: str) -> frozenset[str]:
    by_kind, own = _by_kind(shape), {name: name for name in shape.tensors()}
    kinds = dict.fromkeys(name.partition(".")[0] for name in by_kind.values())
    names = by_kind if pattern.partition(".")[0] in kinds else own
    found = frozenset(name for name, spelling in names.items() if fnmatchcase(spelling, pattern))
    if not found:
        guess = nearest(pattern, [*own, *by_kind.values()])
        raise UserError(
            f"{setting}: {pattern!r} matches no tensor. The nearest name is {guess}, and this model's kinds of layer "
            f"are {', '.join(kinds)}."
        )
    return found


@cache
def _frozen(shape: ModelShape, patterns: tuple[str, ...], only: tuple[int, ...]) -> frozenset[str]:
    prefixes = tuple(f"layers.{index}." for index in only)
    others = frozenset(name for name in shape.tensors() if not name.startswith(prefixes)) if only else frozenset()
    return others.union(*(matching(shape, pattern, "freeze") for pattern in patterns))


def _named_frozen(config: Config) -> frozenset[str]:
    only = aligned_layers(config)
    if not (only or config.optimizer.freeze):
        return frozenset()
    return _frozen(ModelShape.from_model(config.model), tuple(config.optimizer.freeze), only)


def biases_frozen_with_routers(config: Config) -> frozenset[str]:
    """A router whose expert bias moved would choose other experts, although no pattern may name the bias."""
    named = _named_frozen(config)
    biases = frozenset(name.removesuffix("router") + "expert_bias" for name in named if name.endswith(".router"))
    return biases - named if config.model.moe_router_score_function == "sigmoid" else frozenset()


def frozen_tensors(config: Config) -> frozenset[str]:
    """Those that `freeze` names, a frozen router's bias, and under `align` all that lie outside the new mixers."""
    return _named_frozen(config) | biases_frozen_with_routers(config)


@cache
def _size(shape: ModelShape, names: frozenset[str]) -> int:
    return sum(math.prod(spec.shape) for name, spec in shape.tensors().items() if spec.trained and name in names)


def trained_parameters(config: Config) -> int:
    shape, frozen = ModelShape.from_model(config.model), frozen_tensors(config)
    return shape.parameters() - (_size(shape, frozen) if frozen else 0)


def _pattern_and_factor(entry: str) -> tuple[str, float]:
    pattern, _, text = entry.rpartition("=")
    try:
        if pattern and 0 < float(text) < math.inf:
            return pattern.strip(), float(text)
    except ValueError:
        pass
    raise UserError(
        f"lr_multipliers: {entry!r} is not PATTERN=FACTOR with a factor above 0, such as gdn.q_proj=2.5. "
        "freeze holds a tensor still."
    )


def _deciding_entries(config: Config) -> dict[str, str]:
    shape, entries = ModelShape.from_model(config.model), config.optimizer.lr_multipliers
    return {name: it for it in entries for name in matching(shape, _pattern_and_factor(it)[0], "lr_multipliers")}


def rate_multipliers(config: Config) -> dict[str, float]:
    """By tensor. One that is not listed has the run's own rate."""
    return {name: _pattern_and_factor(entry)[1] for name, entry in _deciding_entries(config).items()}


def idle_multipliers(config: Config) -> list[str]:
    """Notes on the entries that decide the rate of no trained tensor."""
    frozen, specs = frozen_tensors(config), ModelShape.from_model(config.model).tensors()
    used = {entry for name, entry in _deciding_entries(config).items() if name not in frozen and specs[name].trained}
    return [
        f"{entry} in lr_multipliers has no effect: each of its tensors is frozen, or matches a later entry."
        for entry in config.optimizer.lr_multipliers
        if entry not in used
    ]
