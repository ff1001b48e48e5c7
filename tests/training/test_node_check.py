"""`doctor` on several nodes, which here share one machine."""

import json
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
from support import Command, cli, free_port


def without_kernels():
    from primus_hybrid.kernels import check

    check.check_kernels = lambda *args: []


def after_the_all_reduce(fault):
    import torch.distributed as dist

    real = dist.all_reduce
    dist.all_reduce = lambda values, group: (real(values, group=group), fault(values))
    without_kernels()


def with_one_wrong_value():
    after_the_all_reduce(lambda values: values[-1].add_(1))


def with_a_hang():
    after_the_all_reduce(lambda values: time.sleep(600))


def with_a_crash():
    after_the_all_reduce(lambda values: os._exit(1))


def with_a_clock_that_only_work_advances(slow_products=(), slow_links=()):
    """A product or a message takes one second, or ten where it involves one of these ranks."""
    import torch
    import torch.distributed as dist

    from primus_hybrid.launch import speed_check

    now = [0]

    def timed(real, slow, peer_of):
        def call(*args, **options):
            now[0] += 10 if {dist.get_rank(), peer_of(args)} & set(slow) else 1
            return real(*args, **options)

        return call

    speed_check.time = SimpleNamespace(perf_counter=lambda: now[0])
    torch.matmul = timed(torch.matmul, slow_products, lambda args: None)
    dist.send, dist.recv = (timed(real, slow_links, lambda args: args[1]) for real in (dist.send, dist.recv))
    without_kernels()


def doctors(*nodes, words=(), first=without_kernels, last=without_kernels):
    job = {"NNODES": len(nodes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    started = [
        Command("doctor", *words, env=job | {"NODE_RANK": n} | own, prepare=first if n == 0 else last)
        for n, own in enumerate(nodes)
    ]
    return [command.result(60) for command in started]


def test_one_machine_shows_its_interfaces_and_whose_they_are():
    out = cli("doctor", env={"NCCL_IB_HCA": "mlx5_3"}, prepare=without_kernels).ok.out
    assert "NCCL_IB_HCA=mlx5_3  Yours." in out
    assert "GLOO_SOCKET_IFNAME=" in out
    assert "all-reduce" not in out
    assert "speed: matrix products" in out


def test_a_lone_node_tests_its_own_ranks_when_asked_and_names_the_slow_ones():
    faults = partial(with_a_clock_that_only_work_advances, slow_products=[3], slow_links=[1])
    out = cli("doctor", "--nproc=4", env={"PRIMUS_HOST": "gpu7"}, prepare=faults).ok.out
    assert "all-reduce over gloo on 4 ranks: ok" in out
    assert [line.partition(" at ")[0] for line in out.splitlines() if line.startswith("slow:")] == [
        "slow: rank 3 (device 3 of gpu7): matrix products",
        "slow: rank 1 (device 1 of gpu7): link inside the node",
    ]


def test_the_node_with_a_slow_link_is_named_and_not_its_neighbours():
    faults = partial(with_a_clock_that_only_work_advances, slow_links=[2])
    nodes = [{"PRIMUS_HOST": name} for name in "abc"]
    for result in doctors(*nodes, words=["--json"], first=faults, last=faults):
        report = json.loads(result.ok.out)
        assert [rank["host"] for rank in report["speeds"]] == list("abc")
        (slow,) = report["outliers"]
        assert (slow["host"], slow["measure"]) == ("c", "inter_node_gb_per_s")
        assert slow["median"] == pytest.approx(10 * slow["value"])


def test_the_nodes_add_up_their_ranks():
    results = doctors({}, {"GLOO_SOCKET_IFNAME": "lo"}, words=["--json", "--nproc=2"])
    for number, result in enumerate(results):
        report = json.loads(result.ok.out)["network"]
        assert (report["node"], report["ranks"], report["all_reduce"]) == (number, 4, {"gloo": True})
        gloo = report["interfaces"]["GLOO_SOCKET_IFNAME"]
        assert (gloo["value"], gloo["yours"]) == ("lo", number == 1)


@pytest.mark.slow
def test_the_node_that_does_not_come_is_named():
    for result in doctors({"NNODES": 3}, {"NNODES": 3, "NODE_RANK": 2}, words=["--timeout=4", "--json"]):
        result.refused("Node 1 of 3 did not come", code=1)
        assert len(result.err.splitlines()) == 1
        assert "Node 1" in json.loads(result.out)["network"]["problem"]


def test_a_master_that_does_not_come_is_named():
    (result,) = doctors({"NNODES": 2, "NODE_RANK": 1}, words=["--timeout=2"])
    result.refused("did not meet at 127.0.0.1", "node 0", code=1)


@pytest.mark.slow
def test_nodes_that_disagree_on_the_job_are_told_so():
    first, second = doctors({}, {"GPUS_PER_NODE": 2}, words=["--timeout=4"])
    second.refused("2 nodes with 2 ranks in all, and this one 2 with 4")
    first.refused("Node 1 of 2", code=1)


@pytest.mark.parametrize(
    ("fault", "seconds", "words"),
    [
        (with_one_wrong_value, 50, "wrong sum"),
        (with_a_crash, 50, "did not finish"),
        pytest.param(with_a_hang, 6, "did not finish", marks=pytest.mark.slow),
    ],
)
def test_a_fault_on_one_node_fails_them_all(fault, seconds, words):
    for result in doctors({}, {}, words=[f"--timeout={seconds}"], last=fault):
        assert "all-reduce over gloo on 2 ranks: FAILED" in result.refused(words, code=1).out


def test_several_nodes_need_a_master():
    cli("doctor", env={"NNODES": 2, "MASTER_ADDR": ""}).refused("MASTER_ADDR")
