"""All that is decided and refused before a rank starts. Every command that starts or describes a run comes here.

Nothing here imports torch, unless a teacher is in transformers' format.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.derived import SYNTHETIC_STEPS, Resolver
from primus_hybrid.config.layers import Layers
from primus_hybrid.config.objectives import OBJECTIVES
from primus_hybrid.config.resolve import resolve_config
from primus_hybrid.config.start import find_start
from primus_hybrid.data.ranges import patiently_if_unattended
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.launch.notes import note_settings
from primus_hybrid.launch.teacher import with_teacher, with_teacher_if_here
from primus_hybrid.model.objectives import Objective
from primus_hybrid.planning.layout import GPUS_PER_NODE, fewest_ranks, micro_batch_sizes
from primus_hybrid.planning.machine import profile_budget, requested_topology, runs_on_gpu
from primus_hybrid.planning.plan import Plan, make_plan, plan_for_this_machine
from primus_hybrid.planning.vocabulary import note_assumed_vocabulary, with_expected_vocabulary
from primus_hybrid.training.folder import check_run_dir
from primus_hybrid.training.resume import check_start


@dataclass(frozen=True)
class ThisMachine:
    """The run starts here, so its memory and back ends are checked too."""

    nproc: int | None = None
    force: bool = False
    """Try a run that the planner says cannot fit."""


@dataclass(frozen=True)
class AssumedMachine:
    """The run may be for another machine, which the config's hardware profile describes."""

    ranks: Callable[[Config], int]
    may_download: bool = False
    """Whether to fetch a teacher's weights, and refuse a teacher that cannot be had."""


def likely_ranks(config: Config, nproc: int | None = None) -> int:
    """As many as a launch would have. A GPU that is named but not here is taken to come in whole nodes."""
    ranks = requested_topology(config, nproc).ranks
    if nproc or os.environ.keys() & {"NNODES", "GPUS_PER_NODE", "WORLD_SIZE"}:
        return ranks
    ranks = math.lcm(ranks, fewest_ranks(config))
    whole_nodes = math.lcm(ranks, GPUS_PER_NODE)
    is_elsewhere = config.hardware.profile != "cpu" and not runs_on_gpu(config)
    if is_elsewhere and config.training.micro_batch_size == "auto" and micro_batch_sizes(config, whole_nodes):
        return whole_nodes
    return ranks


def planned_ranks(config: Config, gpus: int | None) -> int:
    """Those that a cost is estimated for: the user's, the overlay's, the GPUs here, or the layout's."""
    here = len(visible_gpus()) if config.hardware.detected else 0
    return gpus or config.annotation.gpus or math.lcm(here or 1, fewest_ranks(config))


def _check_objective(config: Config, objective: Objective | None) -> None:
    name, ours = config.training.objective, list(OBJECTIVES)
    if not objective and name not in ours:
        raise UserError(
            f"The objective {name} is not one of ours. Pass it to train() in the program that defines it, or give "
            f"objective={ours[0]}, {' or '.join(ours[1:])}."
        )
    if config.training.needs.layerwise and not config.start and not config.data.mock_data:
        raise UserError(
            "objective=align trains the new mixers alone, so all other layers would keep their random weights. Give "
            "load= the run that `primus-cli upcycle` wrote, or mock_data=true for a trial of speed."
        )


def _check_synthetic_tokens(config: Config) -> None:
    """Only a short demonstration from random weights takes them without being told."""
    if not config.data.mock_data or "data.mock_data" not in config.derived:
        return
    steps, start = config.training.train_iters or 0, config.start
    if start and start.kind == "resume" and steps <= (start.config.training.train_iters or 0):
        return
    if config.checkpoint.load:
        run = f"the model of load={config.checkpoint.load}"
    elif start and start.is_primus_step:
        run = f"the model of {start}"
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


def _check_kernel_shapes_file(config: Config) -> None:
    name = config.logging.record_kernel_shapes
    if not (name and Path(name).is_file()):
        return
    with open(name, "rb") as file:
        beginning = file.read(32)
    if beginning and not re.match(rb"format: \d+\nshapes:", beginning):
        raise UserError(f"record_kernel_shapes would replace {name}, which is no such record. Name another file.")


def prepare_config(layers: Layers, objective: Objective | None = None, may_download: bool = False) -> Config:
    """The frozen config with its start, tokenizer and teacher. It refuses what no machine or layout could mend."""
    if objective:
        layers = layers.then(Layers(user={"training.objective": objective.name}))
    config = resolve_config(layers, find_start(layers))
    check_run_dir(config)
    check_start(config)
    _check_objective(config, objective)
    _check_synthetic_tokens(config)
    _check_kernel_shapes_file(config)
    config = with_expected_vocabulary(config)
    config = with_teacher(config) if may_download else with_teacher_if_here(config)
    note_settings(config)
    return config


def prepare_run(layers: Layers, machine: ThisMachine | AssumedMachine, objective: Objective | None = None) -> Plan:
    """The config, and its layout, micro-batch and memory on that machine."""
    if isinstance(machine, ThisMachine):
        minutes = Resolver(layers.values)["distributed_timeout_minutes"]
        config = patiently_if_unattended(lambda: prepare_config(layers, objective, may_download=True), minutes)
        topology = requested_topology(config, machine.nproc)
        return plan_for_this_machine(config, topology, (objective or Objective()).memory, machine.force)
    config = prepare_config(layers, objective, machine.may_download)
    ranks = machine.ranks(config)
    _note_what_a_launch_would_settle(config)
    return make_plan(config, ranks, profile_budget(config, ranks), gpu=config.hardware.profile != "cpu")


def _note_what_a_launch_would_settle(config: Config) -> None:
    start = config.start
    if start and start.kind == "resume" and start.step >= (config.training.train_iters or 0):
        log.note(f"{start.run} has already done {start.step} steps. A larger train_iters goes on.")
    if start and start.kind == "resume" and config.data.train_data_path != start.config.data.train_data_path:
        log.note(f"{start.run} has another train_data_path. A launch is refused unless the content is the same.")
    note_assumed_vocabulary(config)
