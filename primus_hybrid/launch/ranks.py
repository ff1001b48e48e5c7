"""This node's ranks under torch's launcher: passing signals on to them, and showing the error that came first."""

import contextlib
import logging
import os
import resource
import signal
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.launch.children import tie_to_parent
from primus_hybrid.launch.rank import LostContact, run_here
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import STOP_SIGNALS, Stopped, on_stop_signal

FINAL = "final"
"""A file of this name tells restarted ranks that there is no point in going on."""


def _rank_main(job: Job, mailbox: Path) -> None:
    """Leaves its process id, and any error, in `mailbox`."""
    # A killed launcher must not leave ranks behind that go on writing to the run folder.
    tie_to_parent()
    # Until it trains, a rank has nothing to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if (mailbox / FINAL).exists() or not mailbox.exists():
        os._exit(1)
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    trains = mailbox / f"{rank}.trains"
    trains.unlink(missing_ok=True)
    (mailbox / f"{rank}.pid").write_text(str(os.getpid()))
    if os.environ["LOCAL_RANK"] == "0":
        (mailbox / "attempt").write_text(attempt)
    if rank == "0" and attempt != "0":
        print(f"warning: a rank died; restart {attempt} of {job.config.parallel.max_restarts}.", flush=True)

    def report(kind: str, message: str) -> None:
        (mailbox / f"{attempt}-{rank}.{kind}").write_text(message, encoding="utf-8")

    try:
        if "OMP_NUM_THREADS" not in os.environ:
            import torch

            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // job.topology.local_ranks, 1))
        if "megatron.core" in sys.modules:
            from primus_hybrid.compat.megatron import forget_inherited_groups

            forget_inherited_groups()
        run_here(job, lambda message: report("run", message), trains.touch)
        return
    except UserError as error:
        (mailbox / FINAL).touch()
        report("user", str(error))
    except RunError as error:
        report("lost" if isinstance(error, LostContact) else "run", str(error))
    except Exception:
        report("crash", f"Rank {rank} failed:\n{traceback.format_exc()}")
    sys.stdout.flush()
    os._exit(1)


def _first_error(mailbox: Path, exit_codes: dict[int, int]) -> BaseException:
    attempt = (mailbox / "attempt").read_text() if (mailbox / "attempt").exists() else "0"
    reports = sorted(mailbox.glob(f"{attempt}-*"), key=lambda path: (path.suffix == ".lost", path.stat().st_mtime_ns))
    for rank, code in exit_codes.items():
        if code < 0 and all(path.suffix == ".lost" for path in reports):
            if -code in STOP_SIGNALS and not (mailbox / f"{rank}.trains").exists():
                return Stopped(signal.Signals(-code).name)
            cause = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
            return RunError(
                f"Rank {rank} was killed by {signal.Signals(-code).name}.{cause} "
                "The same command resumes from the last checkpoint."
            )
    if not reports:
        return RunError("The ranks ended without saving. The same command resumes from the last checkpoint.")
    return (UserError if reports[0].suffix == ".user" else RunError)(reports[0].read_text(encoding="utf-8"))


def _on_another_thread(work: Callable[[], object]) -> None:
    """A process forked from a thread of `ThreadPoolExecutor` tries to join itself when it exits."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    outcome.result()


def _raise_open_files_limit() -> None:
    """The first node's launcher holds a socket for every rank of the job, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # The hard limit may be above what the kernel allows.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def run_ranks(job: Job) -> None:
    topology, parallel, gpu = job.topology, job.config.parallel, runs_on_gpu(job.config)
    endpoint = topology.master if topology.nodes > 1 else "127.0.0.1:0"
    _raise_open_files_limit()
    if not gpu:
        # CPU ranks are forked, and so share this one import.
        import_megatron(cpu=True)
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing").setLevel(logging.CRITICAL)
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    settings = LaunchConfig(
        min_nodes=topology.nodes,
        max_nodes=topology.nodes,
        nproc_per_node=topology.local_ranks,
        run_id="primus-hybrid" if topology.nodes > 1 else uuid.uuid4().hex,
        rdzv_backend="static" if topology.nodes > 1 else "c10d",
        rdzv_endpoint=endpoint,
        rdzv_configs={"rank": topology.node, "timeout": max(int(60 * parallel.distributed_timeout_minutes), 10)},
        local_addr="127.0.0.1" if topology.nodes == 1 else None,
        max_restarts=parallel.max_restarts,
        start_method="spawn" if gpu else "fork",
    )
    with tempfile.TemporaryDirectory(prefix="primus-hybrid-", ignore_cleanup_errors=True) as folder:
        mailbox = Path(folder)

        def pass_on(number: signal.Signals) -> None:
            (mailbox / FINAL).touch()
            # No step ends before every rank has begun it.
            is_starting = len(list(mailbox.glob("*.trains"))) < topology.local_ranks
            for path in mailbox.glob("*.pid"):
                with contextlib.suppress(ProcessLookupError, ValueError):
                    os.kill(int(path.read_text()), signal.SIGKILL if is_starting else number)
            if is_starting:
                raise Stopped(number.name)

        # On the main thread torch's launcher would take the signals itself, and kill a rank that needs more than
        # 30 seconds to save.
        with on_stop_signal(pass_on):
            try:
                _on_another_thread(lambda: elastic_launch(settings, _rank_main)(job, mailbox))
            except ChildFailedError as error:
                raise _first_error(mailbox, {rank: f.exitcode for rank, f in error.failures.items()}) from None
            except DistError as error:
                cause = str(error).splitlines()[0]
                raise RunError(f"The nodes did not meet at {endpoint}: {cause} Check MASTER_ADDR and NNODES.") from None
