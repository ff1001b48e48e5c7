"""AdamW, by torch's fused kernel."""

from collections import defaultdict
from collections.abc import Callable

import torch

from primus_hybrid.config.schema import OptimizerConfig
from primus_hybrid.optim.shard import OptimizerShard
from primus_hybrid.shapes.optimizer import ADAMW


class AdamW:
    def __init__(self, settings: OptimizerConfig, shards: list[OptimizerShard]) -> None:
        self.shards = shards
        alike = defaultdict(list)
        for it in shards:
            alike[it.weight_decay, it.eps_factor, it.name if settings.relative_lr else it.factor].append(it)
        self._groups = list(alike.values())
        groups: list[dict] = [
            {
                "params": [it.weight for it in group],
                "weight_decay": group[0].weight_decay,
                "eps": settings.adam_eps * group[0].eps_factor,
            }
            for group in self._groups
        ]
        betas = settings.adam_beta1, settings.adam_beta2
        self._adam = torch.optim.AdamW(groups or [{"params": []}], betas=betas, eps=settings.adam_eps, fused=True)
        for shard in shards:
            moments = {kind: shard.values[kind] for kind in ADAMW.states}
            self._adam.state[shard.weight] = {"step": shard.weight.new_zeros(())} | moments

    def set_steps(self, steps_of: Callable[[str], int]) -> None:
        """How many updates the moments of each named tensor have behind them."""
        for shard in self.shards:
            self._adam.state[shard.weight]["step"].fill_(steps_of(shard.name))

    def step(self, lr: float) -> None:
        for shard in self.shards:
            shard.weight.grad = shard.grad
        for group, shards in zip(self._adam.param_groups, self._groups, strict=False):
            group["lr"] = lr * shards[0].factor
        self._adam.step()
