"""AdamW, by torch's fused kernel."""

from collections.abc import Callable

import torch

from primus_hybrid.config.schema import OptimizerConfig
from primus_hybrid.optim.stretch import Stretch
from primus_hybrid.shapes.optimizer import ADAMW


class AdamW:
    def __init__(self, settings: OptimizerConfig, stretches: list[Stretch]) -> None:
        self.stretches = stretches
        groups = [
            {"params": [it.weight for it in stretches if it.weight_decay == decay], "weight_decay": decay}
            for decay in sorted({0.0, settings.weight_decay})
        ]
        betas = settings.adam_beta1, settings.adam_beta2
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=settings.adam_eps, fused=True)
        for stretch in stretches:
            moments = {kind: stretch.values[kind] for kind in ADAMW.states}
            self._adam.state[stretch.weight] = {"step": stretch.weight.new_zeros(())} | moments

    def set_steps(self, steps_of: Callable[[str], int]) -> None:
        """How many updates the moments of each named tensor have behind them."""
        for stretch in self.stretches:
            self._adam.state[stretch.weight]["step"].fill_(steps_of(stretch.name))

    def step(self, lr: float) -> None:
        for stretch in self.stretches:
            stretch.weight.grad = stretch.grad
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
