"""What is decided and refused before any rank starts. Nothing here imports torch."""

import math
import os
import time
from dataclasses import dataclass, field

from primus_hybrid.config import Config
from primus_hybrid.planning.layout import check_layout, fewest_ranks
from primus_hybrid.planning.machine import check_back_ends, machine_budget, runs_on_gpu
from primus_hybrid.planning.plan import Plan, make_plan, refuse_if_hopeless
from primus_hybrid.training.resume import keep_saved_schedule
from primus_hybrid.training.topology import Topology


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
    """Refuses what a launch would, but for memory and back ends: the run may be meant for another machine."""
    keep_saved_schedule(config)
    ranks = Topology.requested(config, nproc).ranks
    check_layout(config, ranks if nproc or "NNODES" in os.environ else math.lcm(ranks, fewest_ranks(config)))
    if config.data.mock_data:
        config.notes.append(f"There is no data, so this runs {config.training.train_iters} steps on synthetic tokens.")
