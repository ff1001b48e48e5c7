"""What is decided and refused before any rank starts. Nothing here imports torch."""

import math
import os
import re
from pathlib import Path

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.finish import finish
from primus_hybrid.config.resolve import SYNTHETIC_STEPS
from primus_hybrid.config.schema import TAUGHT
from primus_hybrid.errors import UserError
from primus_hybrid.launch.teacher import with_teacher_if_here
from primus_hybrid.planning.frozen import idle_multipliers
from primus_hybrid.planning.layout import GPUS_PER_NODE, fewest_ranks, micro_batch_sizes
from primus_hybrid.planning.machine import profile_budget, requested_topology, runs_on_gpu
from primus_hybrid.planning.plan import make_plan
from primus_hybrid.planning.vocabulary import anticipated
from primus_hybrid.training.objective import Objective
from primus_hybrid.training.resume import refuse_an_idle_source


def _refuse_unasked_synthetic_tokens(config: Config) -> None:
    """Only a short demonstration from random weights takes them without being told."""
    if not config.data.mock_data or "data.mock_data" not in config.derived:
        return
    steps = config.training.train_iters or 0
    if config.run.saved_steps() and steps <= (read_run_config(config.run).training.train_iters or 0):
        return
    if config.checkpoint.load:
        run = f"the model of load={config.checkpoint.load}"
    elif config.data.valid_data_path:
        run = "a run that has valid_data_path"
    elif steps > SYNTHETIC_STEPS:
        run = f"for {steps:,} steps"
    else:
        return
    raise UserError(
        f"There is no training data, so this would train {run} on synthetic tokens. Give train_data_path=..., or "
        "mock_data=true if that is what you want."
    )


def _refuse_an_empty_source(config: Config) -> None:
    for name in ("load", "branch"):
        if config[f"checkpoint.{name}"] == "" and not config.run.saved_steps():
            raise UserError(f"{name} is empty, as an unset variable leaves it. Give a run, or {name}=null for none.")


def _refuse_to_replace_a_file_with_shapes(config: Config) -> None:
    name = config.logging.record_kernel_shapes
    if not (name and Path(name).is_file()):
        return
    with open(name, "rb") as file:
        beginning = file.read(32)
    if beginning and not re.match(rb"format: \d+\nshapes:", beginning):
        raise UserError(f"{name} exists, and is not a record of kernel shapes. Give another record_kernel_shapes.")


def _refuse_a_doubtful_start(config: Config) -> None:
    refuse_an_idle_source(config)
    _refuse_an_empty_source(config)
    _refuse_unasked_synthetic_tokens(config)
    _refuse_to_replace_a_file_with_shapes(config)


def launchable(config: Config, objective: Objective | None = None) -> Config:
    """The config with what a saved run keeps, unless it asks for something that a launch would pass over."""
    config = finish(config, {"training.objective": objective.name} if objective else None)
    _refuse_a_doubtful_start(config)
    if not objective and (name := config.training.objective) not in (Objective().name, *TAUGHT):
        raise UserError(
            f"The objective {name} is not one of ours. Pass it to train() in the program that defines it, or give "
            f"objective={Objective().name}, {' or '.join(TAUGHT)}."
        )
    if (shapes := config.logging.record_kernel_shapes) and Path(shapes).exists():
        with open(shapes, "rb") as file:
            if file.read(17) not in (b"", b"format: 1\nshapes:"):
                raise UserError(
                    f"record_kernel_shapes would replace {shapes}, which is no such record. Name another file."
                )
    return config


def rehearse(config: Config, nproc: int | None) -> tuple[Config, list[str]]:
    """Decides and refuses as a launch would, but for memory and back ends: the run may be for another machine.

    A GPU that is named but not here is taken to come in whole nodes. Gives the config and its notes.
    """
    config, notes = anticipated(config)
    _refuse_a_doubtful_start(config)
    config, said = with_teacher_if_here(config)
    ranks, gpu = requested_topology(config, nproc).ranks, config.hardware.profile != "cpu"
    is_auto = config.training.micro_batch_size == "auto"
    if not nproc and not os.environ.keys() & {"NNODES", "GPUS_PER_NODE", "WORLD_SIZE"}:
        ranks = math.lcm(ranks, fewest_ranks(config))
        whole_nodes = math.lcm(ranks, GPUS_PER_NODE)
        if gpu and not runs_on_gpu(config) and is_auto and micro_batch_sizes(config, whole_nodes):
            ranks = whole_nodes
    plan = make_plan(config, ranks, profile_budget(config, ranks), gpu)
    notes += said + idle_multipliers(config)
    if is_auto:
        notes.append(f"micro_batch_size=auto gives {plan.micro_batch_size} on {ranks} x {config.hardware.profile}.")
    if config.data.mock_data:
        notes.append(f"There is no data, so this runs {config.training.train_iters} steps on synthetic tokens.")
    return finish(config, plan.choices), notes
