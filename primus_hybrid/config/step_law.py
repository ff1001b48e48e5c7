"""Step Law (Li et al. 2025, arXiv 2503.04715), from which `auto` takes the learning rate, batch and weight decay."""

import math

from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig

NAME = "Step Law"
FITTED_PARAMETERS = (60e6, 1.1e9)
FITTED_TOKENS = (2e9, 100e9)
WEIGHT_DECAY = 0.1
"""All the runs of the fit had it."""


def learning_rate(parameters: int, tokens: int) -> float:
    """The peak, to three digits."""
    return float(f"{1.79 * parameters**-0.713 * tokens**0.307:.3g}")


def global_batch_size(tokens: int, seq_length: int) -> int:
    """The power of two that is nearest by ratio, because most layouts divide that."""
    samples = 0.58 * tokens**0.571 / seq_length
    return 2 ** max(round(math.log2(samples)), 0)


def is_in_range(parameters: int, tokens: int) -> bool:
    fits_model = FITTED_PARAMETERS[0] <= parameters <= FITTED_PARAMETERS[1]
    return fits_model and FITTED_TOKENS[0] <= tokens <= FITTED_TOKENS[1]


def counted_parameters(model: ModelConfig) -> int:
    """The law's N: those of the trunk's layers, with every expert, and without the embedding and the head."""
    trunk = model.pattern.trunk
    return sum(trunk.count(symbol) * KINDS[symbol].shape_class.from_model(model).parameters() for symbol in set(trunk))
