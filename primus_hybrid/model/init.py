"""Initial weights. Each tensor depends on the seed and its name alone, so every layout and device starts alike."""

import hashlib
import math

import torch
from torch import Tensor

from primus_hybrid.config import Config
from primus_hybrid.optim.muon import logical_matrices
from primus_hybrid.shapes import TensorSpec
from primus_hybrid.shapes.mup import initial_factors

DECAY_RATES = (1.0, 16.0)
"""exp(A_log) is uniform in this range."""
STEP_SIZES = (1e-3, 0.1)
"""softplus(dt_bias) is log-uniform in this range."""


def initial_tensor(name: str, spec: TensorSpec, config: Config) -> Tensor:
    tensor = _drawn(name, spec, config)
    if config.model.use_mup:
        for matrix, factor in zip(logical_matrices(tensor, spec), initial_factors(spec, config.model), strict=True):
            matrix.mul_(factor)
    return tensor


def _drawn(name: str, spec: TensorSpec, config: Config) -> Tensor:
    kind, std, factor = spec.init, config.model.init_method_std, 1.0
    if config.model.init_method == "quiet" and spec.quiet:
        kind, factor = spec.quiet
    digest = hashlib.sha256(f"{config.training.seed}/{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]) >> 1)
    tensor = torch.empty(spec.shape, device="cpu")
    match kind:
        case "normal":
            return tensor.normal_(0, std * factor, generator=generator)
        case "uniform":
            return tensor.uniform_(-(spec.fan_in**-0.5), spec.fan_in**-0.5, generator=generator)
        case "ones":
            return tensor.fill_(1)
        case "zeros":
            return tensor.zero_()
        case "a_log":
            return tensor.uniform_(*DECAY_RATES, generator=generator).log()
        case "dt_bias":
            steps = tensor.uniform_(*map(math.log, STEP_SIZES), generator=generator).exp() * factor
            return steps.expm1().log()
