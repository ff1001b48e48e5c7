"""AdamW, by torch's fused kernel."""

from collections import defaultdict
from collections.abc import Callable

import torch

from primus_hybrid.config.schema import OptimizerConfig
from primus_hybrid.optim.stretch import Stretch
from primus_hybrid.shapes.optimizer import ADAMW


class AdamW:
    def __init__(self, settings: OptimizerConfig, stretches: list[Stretch]) -> None:
        self.stretches = stretches
        alike = defaultdict(list)
        for it in stretches:
            alike[it.weight_decay, it.name if settings.relative_lr else it.factor].append(it)
        self._groups = list(alike.values())
        groups: list[dict] = [
            {"params": [it.weight for it in group], "weight_decay": group[0].weight_decay} for group in self._groups
        ]
        betas = settings.adam_beta1, settings.adam_beta2
        self._adam = torch.optim.AdamW(groups or [{"params": []}], betas=betas, eps=settings.adam_eps, fused=True)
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
        for group, stretches in zip(self._adam.param_groups, self._groups, strict=False):
            group["lr"] = lr * stretches[0].factor
        self._adam.step()
