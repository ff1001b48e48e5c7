"""A launch that stops before any rank starts."""

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.layers import Layers
from primus_hybrid.config.resolve import with_values
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.launch.prepare import AssumedMachine, likely_ranks, prepare_run
from primus_hybrid.launch.submission import missing_data


def dry_run(layers: Layers, nproc: int | None) -> Config:
    """The config as the launch would save it. What another machine may have, data and memory, is only noted."""
    plan = prepare_run(layers, AssumedMachine(lambda config: likely_ranks(config, nproc)))
    config, machine = plan.config, f"{plan.ranks} x {plan.config.hardware.profile}"
    if config.training.micro_batch_size == "auto":
        log.note(f"micro_batch_size=auto gives {plan.micro_batch_size} on {machine}.")
    if config.data.mock_data:
        log.note(f"There is no data, so this runs {config.training.train_iters} steps on synthetic tokens.")
    missing = missing_data(config)
    if missing:
        log.note(f"A launch here would be refused: there is no data at {missing}.")
    if plan.exceeds_budget:
        needed = f"{plan.memory.total / GIB:.3g} GiB"
        log.note(f"A launch on {machine} would be refused: a device needs about {needed}, and has {plan.budget}.")
    return with_values(config, plan.choices)
