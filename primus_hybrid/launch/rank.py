"""One rank in this process, with the failures of the machine put into words."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from primus_hybrid import log
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config
from primus_hybrid.errors import RunError
from primus_hybrid.hardware.network import GLOO, set_interfaces
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.launch.prepare import ThisMachine, prepare_run
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.run.claim import claim
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import timeout_message


class LostContact(RunError):
    """Another rank went away. Its own error, if it left one, says more."""


def _explained(error: Exception, config: Config) -> RunError | None:
    """Failures of the machine, which a traceback would not help with."""
    text = str(error)
    if isinstance(error, OSError) and error.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EFBIG,
        errno.EROFS,
        errno.EACCES,
    ):
        return RunError(
            f"Cannot write {error.filename or f'to {config.checkpoint.run_dir}'}: {error.strerror}. Earlier "
            "checkpoints are untouched; mend that and run the same command again."
        )
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        remedy = "keep_scan_states=false" if config.training.keeps_scan_states else "recompute_granularity=full"
        return RunError(
            f"Out of memory at micro_batch_size={config.training.micro_batch_size}. Lower it, or add "
            f"{remedy}; `primus-cli tune` measures what fits."
        )
    if isinstance(error, RuntimeError) and re.search("connectFullMesh|timed out connecting", text):
        return RunError(
            f"The ranks could not connect over {GLOO}={os.environ.get(GLOO, '')}. Set it to an interface that joins "
            "the nodes; `primus-cli doctor` on every node tests it."
        )
    if isinstance(error, RuntimeError) and re.search("[Tt]imed out|[Tt]imeout", text):
        return RunError(timeout_message("an exchange between ranks", config.parallel.distributed_timeout_minutes))
    if isinstance(error, RuntimeError) and re.search("(closed|reset) by peer|Broken pipe", text):
        return LostContact("Another rank died. The same command resumes from the last checkpoint.")
    return None


def connect_gloo_on_demand() -> None:
    """A gloo group otherwise holds a socket to every other rank, although its collectives reach only a few."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def _leads() -> bool:
    """Whether this process is the first rank, or the launcher that will start it."""
    topology = Topology.requested(gpus=0, nproc=1)
    return int(os.environ["RANK"]) == 0 if topology.launched else topology.node == 0


@contextlib.contextmanager
def notes_of_the_leader() -> Iterator[None]:
    """A run's notes are part of its log, and come once."""
    with log.on_stdout() if _leads() else log.captured():
        yield


def _up_to_date(job: Job) -> Job:
    """The run may have saved since it was prepared, as before a restart of the ranks."""
    config = job.config
    if tuple(config.run.saved_steps()) == (config.start.saved_steps if config.start else ()):
        return job
    with log.captured():
        plan = prepare_run(config.provenance.layers, ThisMachine(job.topology.local_ranks, job.force), job.objective)
    return replace(job, config=plan.config)


def run_here(job: Job, report_hang: Callable[[str], None], on_training: Callable[[], None] = lambda: None) -> None:
    config = job.config
    import_megatron(cpu=not runs_on_gpu(config))
    import torch.distributed as dist

    from primus_hybrid.training.startup import run_rank

    if runs_on_gpu(config):
        # On a CPU gloo also carries a pipeline's sends, which must not wait for a connection.
        connect_gloo_on_demand()
    try:
        if dist.group.WORLD is not None:
            # The caller has joined the ranks, but the run still forms a gloo group of its own.
            set_interfaces(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size())
        with notes_of_the_leader(), claim(config.run) if _leads() else contextlib.nullcontext() as claim_file:
            run_rank(_up_to_date(job), claim_file, report_hang, on_training)
    except (OSError, RuntimeError, MemoryError) as error:
        if explained := _explained(error, config):
            raise explained from None
        raise
