"""How many ranks a job has and where, from the environment."""

import os
import re
import socket
from dataclasses import dataclass

from primus_hybrid.errors import UserError

DEFAULT_PORT = 29500


def _number(name: str, default: int, least: int = 1) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise UserError(f"The variable {name} is {text!r}. It must be a whole number of at least {least}.")
    return int(text) if text else default


def this_host() -> str:
    """By the name that the scheduler knows. A pod's own host name is not its node's."""
    return os.environ.get("PRIMUS_HOST") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def adopt_slurm_step() -> None:
    """Where srun has started one task on each of several nodes, fills in the variables that make them one job."""
    nodes = _number("SLURM_STEP_NUM_NODES", 1)
    # An interactive step has a task on every node too, but the user types on one.
    if nodes == 1 or _number("SLURM_STEP_NUM_TASKS", 1) != nodes or "SLURM_PTY_PORT" in os.environ:
        return
    # The first host of a list such as gpu[08-11,15],big3.
    hosts = re.sub(r"\[(\d+)[^]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    os.environ.setdefault("NNODES", str(nodes))
    os.environ.setdefault("MASTER_ADDR", hosts.partition(",")[0])


def _adopt_kubeflow() -> None:
    """Kubeflow states torchrun's options as variables. Ours win where both are set."""
    fewest, _, most = os.environ["PET_NNODES"].partition(":")
    if most not in ("", fewest) and "NNODES" not in os.environ:
        raise UserError(f"PET_NNODES is {fewest}:{most}, but a job cannot change its size. Give one number of nodes.")
    os.environ.setdefault("NNODES", fewest)
    for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
        if f"PET_{name}" in os.environ:
            os.environ.setdefault(name, os.environ[f"PET_{name}"])
    # The other values, such as auto, mean one rank for each GPU.
    if os.environ.get("PET_NPROC_PER_NODE", "").isdecimal():
        os.environ.setdefault("GPUS_PER_NODE", os.environ["PET_NPROC_PER_NODE"])


def _adopt_pod(gpus: int, nproc: int | None) -> None:
    """Turns a pod's variables into a node's. A PyTorchJob's RANK and WORLD_SIZE describe pods, and not ranks."""
    has_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if has_rank and os.environ.keys() & {"LOCAL_RANK", "LOCAL_WORLD_SIZE"}:
        return
    if "PET_NNODES" in os.environ:
        _adopt_kubeflow()
    elif (nproc or _number("GPUS_PER_NODE", gpus or 1)) == 1:
        return  # A pod of one rank is the same as a rank that was started by hand.
    if has_rank:
        # They go, because the rest of the program takes a process that has them for a rank.
        os.environ.setdefault("NNODES", os.environ.pop("WORLD_SIZE"))
        os.environ.setdefault("NODE_RANK", os.environ.pop("RANK"))


@dataclass(frozen=True)
class Topology:
    nodes: int
    node: int
    local_ranks: int
    launched: bool
    """This process is a rank that a launcher such as torchrun started."""

    @property
    def ranks(self) -> int:
        return _number("WORLD_SIZE", 1) if self.launched else self.nodes * self.local_ranks

    @property
    def master(self) -> str:
        if not os.environ.get("MASTER_ADDR"):
            raise UserError(f"NNODES is {self.nodes}, so MASTER_ADDR must name the node whose NODE_RANK is 0.")
        return f"{os.environ['MASTER_ADDR']}:{_number('MASTER_PORT', DEFAULT_PORT)}"

    @classmethod
    def of_this_rank(cls) -> "Topology":
        local = _number("LOCAL_WORLD_SIZE", 1)
        return cls(_number("WORLD_SIZE", 1) // local, _number("GROUP_RANK", 0, least=0), local, launched=True)

    @classmethod
    def requested(cls, gpus: int, nproc: int | None) -> "Topology":
        """`gpus` are those that the job may use on this node."""
        _adopt_pod(gpus, nproc)
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return cls.of_this_rank()
        nodes, node = _number("NNODES", 1), _number("NODE_RANK", 0, least=0)
        if nodes > 1 and "NODE_RANK" not in os.environ:
            index = "SLURM_NODEID" if "SLURM_NODEID" in os.environ else "JOB_COMPLETION_INDEX"
            node = _number(index, 0, least=0)
        if node >= nodes:
            raise UserError(f"NODE_RANK is {node}, but with NNODES={nodes} it must be below {nodes}.")
        local = _number("GPUS_PER_NODE", gpus or 1) if nproc is None else nproc
        if local < 1 or 0 < gpus < local:
            limit = f"from 1 to the {gpus} visible GPUs" if gpus else "at least 1"
            raise UserError(f"{local} ranks per node were asked for. --nproc and GPUS_PER_NODE must be {limit}.")
        return cls(nodes, node, local, launched=False)
