"""The learning rate of each step."""

import math

from primus_hybrid.config.schema import OptimizerConfig


def learning_rate(settings: OptimizerConfig, step: int) -> float:
    """`step` counts from 1. The warm-up reaches the peak on its last step, and the decay the floor on its last."""
    warmup, end, floor = settings.lr_warmup_iters or 0, settings.lr_decay_iters or 0, settings.min_lr or 0
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.lr_decay_style == "constant":
        return settings.lr
    start = warmup
    if settings.lr_decay_style == "WSD":
        start = max(warmup, end - (settings.lr_wsd_decay_iters or math.ceil(end / 5)))
    done = min(max((step - start) / max(end - start, 1), 0), 1)
    left = (1 + math.cos(math.pi * done)) / 2 if settings.lr_decay_style == "cosine" else 1 - done
    return floor + (settings.lr - floor) * left
