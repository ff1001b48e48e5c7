"""One rank in this process, with the failures of the machine put into words."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from primus_hybrid import log
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.hardware.network import GLOO, set_interfaces
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.launch.prepare import ThisMachine, prepare_run
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.run.files import needs_a_person
from primus_hybrid.training.job import Job
from primus_hybrid.training.watchdog import Supervisor


def _explained(error: Exception, config: Config) -> Outcome | None:
    """Failures of the machine, which a traceback would not help with."""
    text = str(error)
    if isinstance(error, OSError) and needs_a_person(error):
        return Outcome(
            Kind.FATAL,
            f"Cannot write {error.filename or f'to {config.checkpoint.run_dir}'}: {error.strerror}. Earlier "
            "checkpoints are untouched; mend that and run the same command again.",
        )
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        remedy = "keep_scan_states=false" if config.training.keeps_scan_states else "recompute_granularity=full"
        return Outcome(
            Kind.OUT_OF_MEMORY,
            f"Out of memory at micro_batch_size={config.training.micro_batch_size}. Lower it, or add "
            f"{remedy}; `primus-cli tune` measures what fits.",
        )
    if not isinstance(error, RuntimeError):
        return None
    if re.search("connectFullMesh|timed out connecting", text):
        return Outcome(
            Kind.LOST_CONTACT,
            f"The ranks could not connect over {GLOO}={os.environ.get(GLOO, '')}. Set it to an interface that joins "
            "the nodes; `primus-cli doctor` on every node tests it.",
        )
    if re.search("(closed|reset) by peer|Broken pipe|remote process exited|Connection was likely closed", text):
        return Outcome(Kind.LOST_CONTACT, "Another rank died, or cannot be reached.")
    if re.search("[Tt]imed out|[Tt]imeout", text):
        minutes = config.parallel.distributed_timeout_minutes
        return Outcome(
            Kind.HANG,
            f"Timeout: an exchange between ranks did not finish in {minutes:g} minutes, so a rank has hung or cannot "
            "be reached. distributed_timeout_minutes sets the limit.",
        )
    return None


def connect_gloo_on_demand() -> None:
    """A gloo group otherwise holds a socket to every other rank, although its collectives reach only a few."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def leads() -> bool:
    """Whether this process is the first rank, or the launcher that will start it."""
    topology = Topology.requested(gpus=0, nproc=1)
    return int(os.environ["RANK"]) == 0 if topology.launched else topology.node == 0


@contextlib.contextmanager
def notes_of_the_leader() -> Iterator[None]:
    """A run's notes are part of its log, and come once."""
    with log.on_stdout() if leads() else log.captured():
        yield


def _up_to_date(job: Job) -> Job:
    """The run may have saved since it was prepared, or have been restored from its bucket."""
    config, start = job.config, job.config.start
    found = start.saved_steps if start else ()
    if tuple(config.run.saved_steps()) == found and not (start and start.kind == "resume" and start.run.place):
        return job
    with log.captured():
        plan = prepare_run(config.provenance.layers, ThisMachine(job.topology.local_ranks, job.force), job.objective)
    return replace(job, config=plan.config)


def _train(job: Job, claim_file: str | None, supervisor: Supervisor) -> str:
    import torch.distributed as dist

    from primus_hybrid.model.runtime import join_ranks
    from primus_hybrid.training.startup import run_rank

    if runs_on_gpu(job.config):
        # On a CPU gloo also carries a pipeline's sends, which must not wait for a connection.
        connect_gloo_on_demand()
    if dist.group.WORLD is not None:
        # The caller has joined the ranks, but the run still forms a gloo group of its own.
        set_interfaces(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size())
    if job.topology.launched and job.config.checkpoint.remote_run_dir:
        join_ranks(job.config)
        dist.barrier()  # The first rank comes here once it has restored the folder.
    with notes_of_the_leader():
        return run_rank(_up_to_date(job), claim_file, supervisor)


def run_here(job: Job, claim_file: str | None, supervisor: Supervisor) -> Outcome:
    """Only the leading rank has a `claim_file`. It raises only errors that it cannot explain."""
    import_megatron(cpu=not runs_on_gpu(job.config))
    from primus_hybrid.training.replicas import Corruption

    try:
        return Outcome(Kind.DONE, _train(job, claim_file, supervisor))
    except Corruption as error:
        return Outcome(Kind.BAD_NODE if error.host else Kind.FAILURE, str(error), error.host)
    except (UserError, RunError) as error:
        return Outcome.of(error)
    except (OSError, RuntimeError, MemoryError) as error:
        explained = _explained(error, job.config)
        if not explained:
            raise
        return explained
