"""The torch optimizer that carries out each `OptimizerShape`, with its state allocated."""

from collections.abc import Callable

import torch
from torch import Tensor

from primus_hybrid.config.schema import OptimizerConfig
from primus_hybrid.shapes.optimizer import ADAMW, OptimizerShape

Groups = list[tuple[list[Tensor], float]]
"""Master weights, and the share of `weight_decay` that applies to them."""


def _adamw(settings: OptimizerConfig, groups: Groups) -> torch.optim.Optimizer:
    """Megatron would choose among three Adams by what is installed, each with its own state, and never this one.

    Every parameter gets a step counter of its own, which Megatron's loader would make one shared tensor.
    """
    adam = torch.optim.AdamW(
        [{"params": masters, "weight_decay": settings.weight_decay * share} for masters, share in groups],
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_eps,
        fused=True,
    )
    for master in (master for masters, _ in groups for master in masters):
        adam.state[master] = {"step": master.new_zeros(())} | {name: torch.zeros_like(master) for name in ADAMW.states}
    return adam


UPDATE_RULES: dict[OptimizerShape, Callable[[OptimizerConfig, Groups], torch.optim.Optimizer]] = {ADAMW: _adamw}
