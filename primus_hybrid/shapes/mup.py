"""The maximal update parametrisation (muP): how a tensor's start and its updates follow the model's width.

No factor enters the forward pass, so a checkpoint holds a plain model. The division of the logits by the ratio of
the widths lies in the scale of the final norm, whose role is `output`.
"""

import math
from dataclasses import dataclass

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import Role, TensorSpec
from primus_hybrid.shapes.optimizer import MUON, OptimizerShape


@dataclass(frozen=True)
class Scaling:
    """Factors on what a tensor has at the base width."""

    size: float
    """Of its initial values."""
    lr: float
    adam_eps: float
    """It follows the size of the gradient."""


def _growth(role: Role, model: ModelConfig) -> tuple[float, float]:
    """By what factors the outputs and the inputs have grown from the base width."""
    ratio = model.mup_ratio
    outputs = ratio if role in ("hidden", "input") else 1.0
    inputs = ratio if role in ("hidden", "output") else 1.0
    return outputs, inputs


def _size(role: Role, model: ModelConfig) -> float:
    _, inputs = _growth(role, model)
    return 1 / inputs if role == "output" else 1 / math.sqrt(inputs)


def initial_factors(spec: TensorSpec, model: ModelConfig) -> list[float]:
    """On the initial values of each of the tensor's matrices."""
    if spec.init == "uniform":  # Its `fan_in` has the root of the inputs' growth in it already.
        return [_size(role, model) * math.sqrt(_growth(role, model)[1]) for role in spec.roles]
    return [_size(role, model) for role in spec.roles]


def _growth_of_matrices(spec: TensorSpec, base: TensorSpec, model: ModelConfig) -> list[tuple[float, float]]:
    """A hidden matrix's rows are counted, because a group of heads that is alone at the base width grows later."""
    growths = []
    for role, rows, base_rows in zip(spec.roles, spec.matrix_rows, base.matrix_rows, strict=True):
        outputs, inputs = _growth(role, model)
        growths.append((rows / base_rows if role == "hidden" else outputs, inputs))
    return growths


def muon_rates(spec: TensorSpec, base: TensorSpec, model: ModelConfig) -> list[float]:
    """On the learning rate of each of the tensor's matrices. `base` is the tensor at the base width.

    An update's spectral norm should follow the root of outputs over inputs. Muon's follows that of the longer side.
    """
    columns, rates = spec.shape[1], []
    for rows, (outputs, inputs) in zip(spec.matrix_rows, _growth_of_matrices(spec, base, model), strict=True):
        longer_side = max(rows, columns) / max(rows / outputs, columns / inputs)
        rates.append(math.sqrt(outputs / inputs / longer_side))
    return rates


def scaling(spec: TensorSpec, base: TensorSpec, model: ModelConfig, rule: OptimizerShape) -> Scaling:
    """Of a tensor that `rule` updates. Where several matrices share it, this is the first one's."""
    outputs, inputs = _growth_of_matrices(spec, base, model)[0]
    lr = muon_rates(spec, base, model)[0] if rule is MUON else 1 / inputs
    return Scaling(_size(spec.roles[0], model), lr, adam_eps=1 / outputs)
