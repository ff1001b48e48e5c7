"""An all-reduce across the nodes of a job, and the speeds of its ranks, within a time limit.

A collective that hangs cannot be interrupted. So each rank is a child process, which keeps its parent told of what to
say if it never finishes.
"""

import contextlib
import datetime
import json
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from primus_hybrid.errors import RunError, UserError
from primus_hybrid.hardware.network import GLOO, Choice, choose_interfaces, refuse_unknown_interface, set_interfaces
from primus_hybrid.hardware.topology import Topology, this_host
from primus_hybrid.launch.children import child_function
from primus_hybrid.launch.speed_check import RankSpeeds, measure_ranks

ELEMENTS = 1 << 20
ADVICE = {
    "gloo": "Check that GLOO_SOCKET_IFNAME names one network on all nodes, and that no firewall closes it.",
    "nccl": "Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_DEBUG=INFO shows the library's log.",
}


@dataclass
class NetworkReport:
    host: str
    node: int
    nodes: int
    ranks: int
    interfaces: dict[str, Choice]
    all_reduce: dict[str, bool] = field(default_factory=dict)
    """Whether each back end that was tried gave the right sum."""
    problem: str | None = None
    speeds: list[RankSpeeds] = field(default_factory=list)
    """Of all the job's ranks."""

    def lines(self) -> list[str]:
        place = f"node {self.node} of {self.nodes}" if self.ranks > 1 else "in a job on several nodes, would use"
        return [
            f"network: {self.host}, {place}",
            *(f"  {name}={choice.value}  {choice.reason}" for name, choice in self.interfaces.items()),
            *(
                f"  all-reduce over {backend} on {self.ranks} ranks: {'ok' if right else 'FAILED'}"
                for backend, right in self.all_reduce.items()
            ),
        ]


def _meet(report: NetworkReport, rank: int, master: str, patience: datetime.timedelta, warn: Callable) -> Any:
    """The job's store, once every rank has signed in."""
    import torch.distributed as dist

    warn(f"The nodes did not meet at {master}. Start doctor on node 0 too, and check MASTER_ADDR and MASTER_PORT.")
    host, _, port = master.rpartition(":")
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    server = dist.TCPStore(host.strip("[]"), int(port), is_master=serves, timeout=patience, wait_for_workers=False)
    store = dist.PrefixStore("doctor", server)
    shape = json.dumps([report.nodes, report.ranks])
    store.set(f"rank{rank}", shape)
    first = store.get("rank0").decode()
    if first != shape:
        raise UserError(
            "Node 0 expects {} nodes with {} ranks in all, and this one {} with {}. Give every node the same NNODES "
            "and GPUS_PER_NODE.".format(*json.loads(first), *json.loads(shape))
        )
    missing = list(range(report.ranks))
    while missing := [other for other in missing if not store.check([f"rank{other}"])]:
        nodes = sorted({other * report.nodes // report.ranks for other in missing})
        warn(
            f"{'Node' if len(nodes) == 1 else 'Nodes'} {', '.join(map(str, nodes))} of {report.nodes} did not come to "
            f"{master}. Start doctor on every node, each with its own NODE_RANK and the same NNODES and MASTER_ADDR."
        )
        time.sleep(0.2)
    return store


def _sums_rightly(group: Any, device: str) -> bool:
    """Whether every rank got the right sum."""
    import torch
    import torch.distributed as dist

    ranks, pattern = dist.get_world_size(), torch.arange(1, ELEMENTS + 1, dtype=torch.float64)
    values = (pattern * (dist.get_rank() + 1)).to(device)
    dist.all_reduce(values, group=group)
    verdicts: list[Any] = [None] * ranks
    dist.all_gather_object(verdicts, torch.equal(values.cpu(), pattern * (ranks * (ranks + 1) // 2)))
    return all(verdicts)


def _test(report: NetworkReport, rank: int, master: str, gpu: bool, seconds: int, warn: Callable) -> None:
    import torch
    import torch.distributed as dist

    patience = datetime.timedelta(seconds=seconds)
    store = _meet(report, rank, master, patience, warn)
    report.interfaces = set_interfaces(store, rank, report.ranks)
    for backend in ["gloo", "nccl"] if gpu else ["gloo"]:
        report.all_reduce[backend] = False
        warn(f"The all-reduce over {backend} did not finish, with {GLOO}={os.environ[GLOO]}. {ADVICE[backend]}")
        if backend == "gloo":
            dist.init_process_group("gloo", store=store, rank=rank, world_size=report.ranks, timeout=patience)
            group, device = None, "cpu"
        else:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            group, device = dist.new_group(backend="nccl", timeout=patience), "cuda"
        if not _sums_rightly(group, device):
            raise RunError(f"The all-reduce over {backend} gave a wrong sum. Do not train on these nodes.")
        report.all_reduce[backend] = True
    warn(f"The ranks' speeds could not be measured over {backend}. {ADVICE[backend]}")
    torch.set_num_threads(1)  # CPU ranks would take each other's cores.
    report.speeds = measure_ranks(report.host, report.ranks // report.nodes, group, device)


def _rank_main(report: NetworkReport, place: dict[str, str], master: str, gpu: bool, seconds: int, pipe: Any) -> None:
    os.environ.update(place)
    # Even if its parent is killed, this process must not hold the job's port for good.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds + 10)
    # The libraries log stack traces when a peer is missing, and standard output may be for JSON alone.
    log = os.dup(2) if os.environ.get("NCCL_DEBUG") else os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def warn(problem: str | None) -> None:
        report.problem = problem
        pipe.send(report)

    try:
        _test(report, int(os.environ["RANK"]), master, gpu, seconds, warn)
        warn(None)
    except UserError as error:
        pipe.send(error)
    except RunError as error:
        warn(str(error))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warn(f"{report.problem} ({type(error).__name__}: {cause})")
    os._exit(0)


def _places(topology: Topology) -> list[dict[str, str]]:
    """The variables of each rank that this process is to start."""
    if topology.launched:
        return [{}]
    local = topology.local_ranks
    return [
        {"RANK": str(topology.node * local + n), "LOCAL_RANK": str(n), "LOCAL_WORLD_SIZE": str(local)}
        for n in range(local)
    ]


def _meeting_place(topology: Topology) -> str:
    if topology.launched or topology.nodes > 1:
        return topology.master
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def check_nodes(topology: Topology, gpu: bool, seconds: int, even_alone: bool) -> NetworkReport:
    """This node's interfaces and how the all-reduce went. A lone node tests its own ranks only with `even_alone`."""
    refuse_unknown_interface()
    ranks = topology.ranks if topology.launched or topology.nodes > 1 or even_alone else 1
    report = NetworkReport(this_host(), topology.node, topology.nodes, ranks, choose_interfaces())
    if ranks == 1:
        return report
    master = _meeting_place(topology)
    report.problem = "The ranks did not get as far as meeting. Try a longer --timeout."
    latest: dict[Any, NetworkReport | UserError] = {}
    with contextlib.ExitStack() as cleanup:
        for place in _places(topology):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            cleanup.enter_context(child_function(_rank_main, report, place, master, gpu, seconds, theirs, spawn=gpu))
            theirs.close()
            latest[ours] = report
        running: list[Connection] = list(latest)
        deadline = time.monotonic() + seconds
        while running and (left := deadline - time.monotonic()) > 0:
            for pipe in cast(list[Connection], wait(running, left)):
                try:
                    latest[pipe] = pipe.recv()
                except EOFError:
                    running.remove(pipe)
    reports = []
    for pipe, outcome in latest.items():
        if isinstance(outcome, UserError):
            raise outcome
        if outcome.problem and pipe in running:
            outcome.problem = f"Gave up after {seconds} seconds (--timeout). {outcome.problem}"
        reports.append(outcome)
    return next((outcome for outcome in reports if outcome.problem), reports[0])
