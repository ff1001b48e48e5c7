"""What is decided and refused before any rank starts. Nothing here imports torch."""

import math
import os
import time
from dataclasses import dataclass, field

from primus_hybrid.config import Config
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.planning.layout import fewest_ranks, micro_batch_sizes
from primus_hybrid.planning.machine import (
    check_back_ends,
    machine_budget,
    profile_budget,
    requested_topology,
    runs_on_gpu,
)
from primus_hybrid.planning.plan import Plan, make_plan, refuse_if_hopeless
from primus_hybrid.planning.speed import GPUS_PER_NODE
from primus_hybrid.planning.vocabulary import anticipate_vocabulary
from primus_hybrid.training.resume import keep_saved_schedule


@dataclass
class Job:
    config: Config
    topology: Topology
    force: bool
    launched_at: float = field(default_factory=time.time)

    def plan(self) -> Plan:
        config, gpu = self.config, runs_on_gpu(self.config)
        check_back_ends(config)
        plan = make_plan(config, self.topology.ranks, machine_budget(config, self.topology.local_ranks), gpu)
        if not self.force:
            refuse_if_hopeless(plan, gpu)
        return plan


def rehearse(config: Config, nproc: int | None) -> None:
    """Decides and refuses as a launch would, but for memory and back ends: the run may be for another machine.

    A GPU that is named but not here is taken to come in whole nodes.
    """
    keep_saved_schedule(config)
    anticipate_vocabulary(config)
    ranks, gpu = requested_topology(config, nproc).ranks, config.hardware.profile != "cpu"
    if not nproc and not os.environ.keys() & {"NNODES", "GPUS_PER_NODE", "WORLD_SIZE"}:
        ranks = math.lcm(ranks, fewest_ranks(config))
        whole_nodes = math.lcm(ranks, GPUS_PER_NODE)
        is_auto = config.training.micro_batch_size == "auto"
        if gpu and not runs_on_gpu(config) and is_auto and micro_batch_sizes(config, whole_nodes):
            ranks = whole_nodes
    size = make_plan(config, ranks, profile_budget(config, ranks), gpu).micro_batch_size
    if config.training.micro_batch_size == "auto":
        config.training.micro_batch_size = size
        config.notes.append(f"micro_batch_size=auto gives {size} on {ranks} x {config.hardware.profile}.")
    if config.data.mock_data:
        config.notes.append(f"There is no data, so this runs {config.training.train_iters} steps on synthetic tokens.")
