"""The speed that `plan` states: the model's with a range around it, or else what `tune` has measured."""

from dataclasses import dataclass

from primus_hybrid.config import Config
from primus_hybrid.planning.layout import mean_batch
from primus_hybrid.planning.measured import nearest_measurement
from primus_hybrid.planning.plan import Plan, with_training
from primus_hybrid.planning.rates import assumption, spread
from primus_hybrid.planning.speed import SpeedModel

MEASURED_SPREAD = 1.1
"""A trial is a few steps on synthetic tokens, with no saves and no validation."""


@dataclass(frozen=True)
class Forecast:
    tokens_per_s: float
    """Per device."""
    spread: float
    """The run may be this many times faster or slower."""
    is_measured: bool
    assumption: str


def estimated(plan: Plan) -> Forecast:
    speed = mean_batch(plan.config) * plan.config.training.seq_length / plan.step_seconds / plan.ranks
    return Forecast(speed, spread(plan.config, plan.ranks), False, assumption(plan.config))


def forecast(plan: Plan, gpu: bool) -> Forecast:
    measured = nearest_measurement(plan.config, plan.ranks, plan.micro_batch_size)
    if not measured:
        return estimated(plan)

    def model_speed(config: Config, micro_batch_size: int) -> float:
        return mean_batch(config) / SpeedModel(config, plan.ranks, gpu).step_seconds(micro_batch_size)

    speed, tried = measured.tokens_per_s, (measured.micro_batch_size, measured.global_batch_size)
    planned = plan.micro_batch_size, mean_batch(plan.config)
    basis = f"the {speed:,.0f} tokens/s/device that tune measured at micro_batch_size={measured.micro_batch_size}"
    if planned != tried:
        trial = with_training(plan.config, global_batch_size=measured.global_batch_size, step_batch_size_schedule=None)
        speed *= model_speed(plan.config, plan.micro_batch_size) / model_speed(trial, measured.micro_batch_size)
        basis += f" and global_batch_size={measured.global_batch_size}, scaled to these batches"
    return Forecast(speed, MEASURED_SPREAD, True, basis)
