"""AdamW by our Triton kernel, which also scales the gradients and writes the model's bf16 weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from primus_hybrid.config.schema import OptimizerConfig
from primus_hybrid.optim.muon import Muon
from primus_hybrid.optim.shard import OptimizerShard


def _is_rounded(shard: OptimizerShard) -> bool:
    """Otherwise the parameter is in fp32, and is its own master."""
    return shard.parameter.dtype != torch.float32


def _step_muon(muon: Muon, lr: float, scale: Tensor | None, clip: float) -> None:
    """Muon's matrices need the scaling and the cast as passes of their own."""
    own = list(muon.shards.values())
    if own and scale is not None:
        torch._foreach_mul_([it.grad for it in own], scale * clip)
    elif own and clip != 1:
        torch._foreach_mul_([it.grad for it in own], clip)
    muon.step(lr)
    if rounded := list(filter(_is_rounded, own)):
        torch._foreach_copy_([it.in_model for it in rounded], [it.weight for it in rounded])


class FusedAdamW:
    def __init__(self, settings: OptimizerConfig, shards: list[OptimizerShard]) -> None:
        from primus_hybrid.kernels.gpu.adamw import OnePassAdamW  # Only after the choice of Triton's interpreter.

        self.shards, self._steps = shards, [0] * len(shards)
        betas = settings.adam_beta1, settings.adam_beta2
        weights, eps_factors = [it.weight for it in shards], [it.eps_factor for it in shards]
        self._kernel = OnePassAdamW(weights, betas, settings.adam_eps, eps_factors)

    def set_steps(self, steps_of: Callable[[str], int]) -> None:
        """How many updates the moments of each named tensor have behind them."""
        self._steps = [steps_of(it.name) for it in self.shards]

    def step(self, lr: float, scale: Tensor | None, clip: float, beside: Muon | None) -> None:
        """Updates the masters and the model's weights, by the gradients times `scale` and `clip`."""
        self._steps = [steps + 1 for steps in self._steps]
        slots = [
            (
                it.weight,
                it.grad,
                it.values["exp_avg"],
                it.values["exp_avg_sq"],
                it.in_model if _is_rounded(it) else None,
            )
            for it in self.shards
        ]
        decays, rates = [it.weight_decay for it in self.shards], [lr * it.factor for it in self.shards]
        self._kernel.step(slots, self._steps, decays, rates, scale, clip)
        if beside:
            _step_muon(beside, lr, scale, clip)
