"""Initial weights. Each tensor depends on the seed and its name alone, so every layout and device starts alike."""

import hashlib
import math

import torch
from torch import Tensor

from primus_hybrid.shapes import TensorSpec

DECAY_RATES = (1.0, 16.0)
"""exp(A_log) is uniform in this range."""
STEP_SIZES = (1e-3, 0.1)
"""softplus(dt_bias) is log-uniform in this range."""


def initial_tensor(name: str, spec: TensorSpec, seed: int, std: float) -> Tensor:
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]) >> 1)
    tensor = torch.empty(spec.shape, device="cpu")
    match spec.init:
        case "normal":
            return tensor.normal_(0, std, generator=generator)
        case "uniform":
            return tensor.uniform_(-(spec.fan_in**-0.5), spec.fan_in**-0.5, generator=generator)
        case "ones":
            return tensor.fill_(1)
        case "zeros":
            return tensor.zero_()
        case "a_log":
            return tensor.uniform_(*DECAY_RATES, generator=generator).log()
        case "dt_bias":
            return tensor.uniform_(*map(math.log, STEP_SIZES), generator=generator).exp().expm1().log()
