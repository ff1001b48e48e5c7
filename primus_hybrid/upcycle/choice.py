"""Which layers keep attention, from what it costs to replace each one alone. Free of torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from primus_hybrid.errors import UserError

COPIES_BELOW = 0.75
"""A teacher copies if its loss on a repeat is below this share of that of a blind guess."""
SINK_GROWTH = 2.5


@dataclass(frozen=True)
class LayerScore:
    layer: int
    error: float
    """The new mixer's squared error, as a share of that of a layer which adds nothing."""
    text: float
    """The KL from the teacher when this layer alone is replaced."""
    copy: float
    """How much the loss on a repeat then rises."""
    score: float
    """Its share of all layers' `text`, plus its share of their `copy`."""


def teacher_copies(loss_on_repeats: float, symbols: int) -> bool:
    return loss_on_repeats < COPIES_BELOW * math.log(symbols)


def _shares(costs: Sequence[float]) -> list[float]:
    total = sum(max(cost, 0) for cost in costs)
    return [max(cost, 0) / total if total else 0 for cost in costs]


def scored(errors: Sequence[float], text: Sequence[float], copy: Sequence[float], copies: bool) -> list[LayerScore]:
    """Text alone would drop the layers that copy. Where the teacher cannot copy, that measure is only noise."""
    sums = _shares(text)
    if copies:
        sums = [of_text + of_copy for of_text, of_copy in zip(sums, _shares(copy), strict=True)]
    return [LayerScore(layer, *row) for layer, row in enumerate(zip(errors, text, copy, sums, strict=True))]


def highest(scores: Sequence[LayerScore], count: int) -> list[int]:
    return sorted(it.layer for it in sorted(scores, key=lambda it: -it.score)[:count])


def sink_layers(prominences: Sequence[float]) -> list[int]:
    """Those that make a document's first token stand out, so that later attention can park on it."""
    return [layer for layer, (before, after) in enumerate(pairwise(prominences)) if after > SINK_GROWTH * before]


def how_many(keep: int | None, named: Sequence[int] | None, layers: int) -> int:
    """The default is a quarter, rounded up."""
    if named is None:
        if keep is not None and not 0 <= keep <= layers:
            raise UserError(f"--keep is {keep}, but the model has {layers} attention layers. Give 0 to {layers}.")
        return min(math.ceil(layers / 4), layers - 1) if keep is None else keep
    if keep is not None:
        raise UserError("--keep and --keep-layers both say which layers keep attention. Give one of them.")
    for layer in named:
        if not 0 <= layer < layers:
            raise UserError(f"--keep-layers names layer {layer}, but the model's are numbered 0 to {layers - 1}.")
        if named.count(layer) > 1:
            raise UserError(f"--keep-layers names layer {layer} twice. Name each once.")
    return len(named)
