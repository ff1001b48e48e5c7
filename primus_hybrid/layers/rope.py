"""Rotary positions, plain, with YaRN and with Llama 3's scaling."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from primus_hybrid.config import ModelConfig
from primus_hybrid.kernels import Documents, Kernels


def _magnitude(model: ModelConfig, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(model.rotary_scaling_factor) if model.rope_type == "yarn" else 1.0


def mla_softmax_scale(model: ModelConfig) -> float:
    return (model.qk_head_dim + model.qk_pos_emb_head_dim) ** -0.5 * _magnitude(model, model.mscale_all_dim) ** 2


def _stretched(model: ModelConfig, plain: list[float], ramp: list[float]) -> tuple[float, ...]:
    """A frequency stays where the ramp is 0 or less, and is divided by the whole factor where it is 1 or more."""
    shares = (min(max(share, 0), 1) for share in ramp)
    return tuple(f * (1 - s + s / model.rotary_scaling_factor) for f, s in zip(plain, shares, strict=True))


def frequencies(model: ModelConfig, dim: int) -> tuple[float, ...]:
    plain = [model.rotary_base ** (-2 * pair / dim) for pair in range(dim // 2)]
    if model.rope_type == "llama3":
        low, high = model.low_freq_factor, model.high_freq_factor
        turns = [f * model.original_max_position_embeddings / (2 * math.pi) for f in plain]
        return _stretched(model, plain, [(high - count) / (high - low) for count in turns])
    if model.rope_type != "yarn":
        return tuple(plain)

    def pair_with(turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        return dim / 2 * math.log(model.original_max_position_embeddings / (2 * math.pi * turns), model.rotary_base)

    first, last = max(math.floor(pair_with(model.beta_fast)), 0), min(math.ceil(pair_with(model.beta_slow)), dim - 1)
    return _stretched(model, plain, [(pair - first) / (last - first or 1e-3) for pair in range(dim // 2)])


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # Training may use the same table later.
def _table(frequencies: tuple[float, ...], amplitude: float, length: int, device: torch.device) -> Tensor:
    """[length, 2, pairs]: cosines and sines. Angles are made in fp64, so that far positions stay exact."""
    angles = torch.arange(length, dtype=torch.float64)[:, None] * torch.tensor(frequencies, dtype=torch.float64)
    return (amplitude * torch.stack([angles.cos(), angles.sin()], 1)).float().to(device)


class Rope:
    """Rotates the last `dim` channels of [rows, length, heads, channels] by each token's place in its document."""

    def __init__(self, model: ModelConfig, kernels: Kernels, dim: int, adjacent_pairs: bool) -> None:
        self.kernels = kernels
        self.enabled, self.adjacent_pairs = model.rope_type != "none", adjacent_pairs
        self.frequencies = frequencies(model, dim)
        self.amplitude = _magnitude(model, model.mscale) / _magnitude(model, model.mscale_all_dim)

    def __call__(self, x: Tensor, documents: Documents, longest: int = 0) -> Tensor:
        """The result holds the first channels of all pairs, then the second. Queries and keys agree on that.

        `longest` bounds the positions, where they are not those of whole rows.
        """
        if not self.enabled:
            return x
        table = _table(self.frequencies, self.amplitude, longest or documents.length, x.device)
        return self.kernels.rotate(x, table, self.adjacent_pairs, documents)
