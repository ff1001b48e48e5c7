"""A process's place in a job and its memory, as a scheduler states them."""

import os
from types import SimpleNamespace

import psutil
import pytest

from primus_hybrid.errors import UserError
from primus_hybrid.hardware import memory
from primus_hybrid.hardware.topology import Topology

TRAINER = "PET_NNODES=4 PET_NODE_RANK=2 PET_MASTER_ADDR=first PET_MASTER_PORT=7"
MASTER = "MASTER_ADDR=first MASTER_PORT=7"


@pytest.fixture
def requested(monkeypatch):
    def of(variables, gpus=8, nproc=None):
        monkeypatch.setattr(os, "environ", dict(word.split("=") for word in variables.split()))
        return Topology.requested(gpus, nproc)

    return of


@pytest.mark.parametrize(
    ("variables", "nproc", "local_ranks"),
    [
        (f"{TRAINER} PET_NPROC_PER_NODE=auto", None, 8),
        (f"{TRAINER} PET_NPROC_PER_NODE=4", None, 4),
        (f"{TRAINER} PET_NPROC_PER_NODE=4", 2, 2),
        (f"{TRAINER} PET_NPROC_PER_NODE=8 RANK=2 WORLD_SIZE=32", None, 8),
        (f"{MASTER} RANK=2 WORLD_SIZE=4", None, 8),
        (f"{MASTER} RANK=2 WORLD_SIZE=4 GPUS_PER_NODE=4", None, 4),
        (f"{MASTER} RANK=2 WORLD_SIZE=4", 2, 2),
        (f"{MASTER} NNODES=4 JOB_COMPLETION_INDEX=2", None, 8),
    ],
)
def test_a_pod_is_a_node(requested, variables, nproc, local_ranks):
    topology = requested(variables, nproc=nproc)
    assert (topology, topology.master) == (Topology(4, 2, local_ranks, launched=False), "first:7")
    assert not os.environ.keys() & {"RANK", "WORLD_SIZE"}
    assert Topology.requested(8, nproc) == topology


@pytest.mark.parametrize(
    ("variables", "gpus"), [(f"{TRAINER} LOCAL_RANK=1 LOCAL_WORLD_SIZE=8", 8), ("LOCAL_RANK=1", 8), ("", 1), ("", 0)]
)
def test_a_rank_of_torchrun_or_one_started_by_hand_stays_a_rank(requested, variables, gpus):
    topology = requested(f"RANK=17 WORLD_SIZE=32 {variables}", gpus)
    assert (topology.launched, topology.ranks, os.environ["RANK"]) == (True, 32, "17")


def test_the_pods_of_an_indexed_job_may_be_runs_of_their_own(requested):
    assert requested("JOB_COMPLETION_INDEX=2") == Topology(1, 0, 8, launched=False)


def test_a_pod_is_refused_what_it_cannot_do(requested):
    with pytest.raises(UserError, match="cannot change its size"):
        requested("PET_NNODES=2:4")
    with pytest.raises(UserError, match="the 2 visible GPUs"):
        requested("RANK=0 WORLD_SIZE=2 GPUS_PER_NODE=8", gpus=2)


def v2(folder, limit, usage):
    stat = "anon 5\nfile 90\nshmem 60\nactive_file 10\ninactive_file 20\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": usage, f"{folder}/memory.stat": stat}


def v1(folder, limit, usage):
    stat = "inactive_file 1\ntotal_cache 90\ntotal_active_file 10\ntotal_inactive_file 20\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("own", "files", "total", "free"),
    [
        ("0::/job/step", v2("job", 400, 300) | v2("job/step", "max", 100), 400, 130),
        ("0::/job/step", v2("job", 400, 390) | v2("job/step", 200, 100), 200, 40),
        ("0::/", v2(".", 400, 300), 400, 130),
        ("0::/", v2(".", 5000, 300), 1000, 800),
        ("5:cpu:/other\n4:memory:/job/step\n0::/", v1("job", 400, 300) | v1("job/step", 2**63 - 4096, 9), 400, 130),
        ("4:memory:/docker/hidden", v1(".", 400, 300), 400, 130),
        ("0::/", {}, 1000, 800),
    ],
)
def test_memory_ends_at_the_tightest_cgroup(tmp_path, monkeypatch, own, files, total, free):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=800))
    assert (memory.host_memory(), memory.free_host_memory()) == (total, free)
