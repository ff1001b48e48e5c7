"""Starting a job: in this process, as one rank of someone else's launcher, or under a launcher of our own."""

from collections.abc import Sequence

from primus_hybrid.config import Config
from primus_hybrid.config.layers import Layers
from primus_hybrid.hardware.network import refuse_unknown_interface
from primus_hybrid.launch.in_process import run_in_process
from primus_hybrid.launch.launcher import run_attempts
from primus_hybrid.launch.prepare import ThisMachine, prepare_run
from primus_hybrid.launch.rank import notes_of_the_leader
from primus_hybrid.model.objectives import Objective
from primus_hybrid.planning.machine import apply_environment, requested_topology
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.job import Job


def _may_restart(config: Config, in_a_program: bool) -> bool:
    if config.parallel.max_restarts is not None:
        return config.parallel.max_restarts > 0
    return config.checkpoint.save_checkpoints and not in_a_program


def launch(
    layers: Layers,
    machine: ThisMachine,
    callbacks: Sequence[Callback] = (),
    objective: Objective | None = None,
    in_a_program: bool = False,
) -> None:
    """Trains until the run ends or stops. A program's single rank stays in its process, where its callbacks are."""
    with notes_of_the_leader():
        config = prepare_run(layers, machine, objective).config
    topology = requested_topology(config, machine.nproc)
    job = Job(config, topology, machine.force, tuple(callbacks), objective)
    apply_environment(config)
    refuse_unknown_interface()
    needs_a_launcher = not topology.launched and (topology.ranks > 1 or _may_restart(config, in_a_program))
    outcome = run_attempts(job) if needs_a_launcher else run_in_process(job)
    outcome.conclude()
