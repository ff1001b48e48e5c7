"""One launch of a run, as every rank is given it. Nothing here imports torch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from primus_hybrid.config import Config
from primus_hybrid.config.finish import finish
from primus_hybrid.config.origin import Values
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.planning.machine import check_back_ends, machine_budget, runs_on_gpu
from primus_hybrid.planning.plan import Plan, make_plan, refuse_if_hopeless
from primus_hybrid.run import RunFolder
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.objective import Objective


@dataclass
class Job:
    config: Config
    topology: Topology
    force: bool
    callbacks: Sequence[Callback] = ()
    objective: Objective = field(default_factory=Objective)
    launched_at: float = field(default_factory=time.time)

    @property
    def run(self) -> RunFolder:
        return self.config.run

    def settle(self, found: Values | None = None) -> None:
        self.config = finish(self.config, found)

    def plan(self) -> Plan:
        config, gpu = self.config, runs_on_gpu(self.config)
        check_back_ends(config)
        budget = machine_budget(config, self.topology.local_ranks)
        plan = make_plan(config, self.topology.ranks, budget, gpu, self.objective.memory)
        if not self.force:
            refuse_if_hopeless(plan, gpu)
        return plan
