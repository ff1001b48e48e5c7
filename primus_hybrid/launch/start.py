"""Starting a job: in this process, as one rank of someone else's launcher, or through torch's launcher."""

import sys
from collections.abc import Sequence

from primus_hybrid.config import Config
from primus_hybrid.hardware.network import refuse_unknown_interface
from primus_hybrid.launch.rank import run_here
from primus_hybrid.launch.ranks import run_ranks
from primus_hybrid.launch.teacher import with_teacher
from primus_hybrid.planning.machine import apply_environment, requested_topology
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.job import Job
from primus_hybrid.training.objective import Objective


def launch(
    config: Config,
    nproc: int | None,
    force: bool,
    callbacks: Sequence[Callback] = (),
    objective: Objective | None = None,
) -> None:
    """`config` is what `launchable` gave."""
    job = Job(
        with_teacher(config), requested_topology(config, nproc), force, tuple(callbacks), objective or Objective()
    )
    job.plan()
    apply_environment(config)
    refuse_unknown_interface()
    if job.topology.launched or (job.topology.ranks == 1 and not config.parallel.max_restarts):
        run_here(job, lambda message: print(f"error: {message}", file=sys.stderr))
    else:
        run_ranks(job)
