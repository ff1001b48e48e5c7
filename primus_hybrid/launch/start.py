"""Starting a job: in this process, as one rank of someone else's launcher, or through torch's launcher."""

import sys
from collections.abc import Sequence

from primus_hybrid.config.layers import Layers
from primus_hybrid.hardware.network import refuse_unknown_interface
from primus_hybrid.launch.prepare import ThisMachine, prepare_run
from primus_hybrid.launch.rank import notes_of_the_leader, run_here
from primus_hybrid.launch.ranks import run_ranks
from primus_hybrid.model.objectives import Objective
from primus_hybrid.planning.machine import apply_environment, requested_topology
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.job import Job


def launch(
    layers: Layers, machine: ThisMachine, callbacks: Sequence[Callback] = (), objective: Objective | None = None
) -> None:
    """Trains until the run ends or stops."""
    with notes_of_the_leader():
        config = prepare_run(layers, machine, objective).config
    topology = requested_topology(config, machine.nproc)
    job = Job(config, topology, machine.force, tuple(callbacks), objective)
    apply_environment(config)
    refuse_unknown_interface()
    if topology.launched or (topology.ranks == 1 and not config.parallel.max_restarts):
        run_here(job, lambda message: print(f"error: {message}", file=sys.stderr))
    else:
        run_ranks(job)
