"""The learning rate of each step."""

import math
from collections.abc import Callable

from primus_hybrid.config.schema import Config, OptimizerConfig


def learning_rate(settings: OptimizerConfig, step: int, clock: Callable[[int], float] = float) -> float:
    """`step` counts from 1. The warm-up reaches the peak on its last step, and the decay the floor on its last.

    `clock` says how far the schedule has come after a step.
    """
    warmup, end, floor = settings.lr_warmup_iters or 0, settings.lr_decay_iters or 0, settings.min_lr or 0
    if warmup and step <= warmup:
        return settings.lr * clock(step) / clock(warmup)
    if settings.lr_decay_style == "constant":
        return settings.lr
    start = clock(warmup)
    if settings.lr_decay_style == "WSD":
        length = settings.lr_wsd_decay_iters
        start = max(start, clock(max(end - length, 0)) if length else clock(end) - math.ceil(clock(end) / 5))
    done = min(max((clock(step) - start) / max(clock(end) - start, clock(1)), 0), 1)
    left = (1 + math.cos(math.pi * done)) / 2 if settings.lr_decay_style == "cosine" else 1 - done
    return floor + (settings.lr - floor) * left


def _goes_by_tokens(config: Config, step: int) -> bool:
    """In a run whose length is in steps, a warm-up or a final decay may still be stated in tokens."""
    if config.has_token_schedule:
        return True
    if step <= (config.optimizer.lr_warmup_iters or 0):
        return bool(config.training.step_batch_size_schedule) and "optimizer.lr_warmup_iters" in config.derived
    return config.optimizer.lr_decay_style == "WSD" and "optimizer.lr_wsd_decay_iters" in config.derived


def scheduled_rate(config: Config, step: int) -> float:
    """A schedule in tokens goes by the tokens, so that a change of the global batch keeps its curve."""
    timeline, step = config.timeline, max(step - config.optimizer.lr_lag_iters, 0)
    if timeline.earlier and _goes_by_tokens(config, step):
        return learning_rate(config.optimizer, step, lambda step: timeline.samples(step) / timeline.batch_of(1))
    return learning_rate(config.optimizer, step)
