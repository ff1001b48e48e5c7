"""The choice of interfaces, on mocked machines."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
from support import train

from primus_hybrid.hardware import network
from primus_hybrid.hardware.network import ADAPTERS, GLOO, NCCL, choose_interfaces, set_interfaces
from primus_hybrid.hardware.topology import adopt_slurm_step

ROUTES = """Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0
eno1 00000000 0101A8C0 0003 0 0 100 00000000 0 0 0
"""


class Store(dict):
    set = dict.__setitem__

    def get(self, key):
        return self[key].encode()


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Becomes node N of a cluster with an office network, a fabric, InfiniBand and Docker's bridge."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(network, "INFINIBAND", tmp_path / "infiniband")
    monkeypatch.setattr(network, "ROUTES", tmp_path / "route")
    monkeypatch.setattr(network, "NCCL_FILES", [str(tmp_path / "nccl.conf")])
    (tmp_path / "route").write_text(ROUTES)

    def become(number, master=None, hosts=None, **more):
        nets = {"lo": "127.0.0", "docker0": "172.17.0", "ens2": "10.0.0", "eno1": "192.168.1", "ib0": "10.9.0"} | more
        own = {name: f"{net}.{1 if name in ('lo', 'docker0') else number + 1}" for name, net in nets.items()}
        entries = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in own.items()}

        class Socket(socket.socket):
            def connect(self, target):
                self.net = "127.0.0" if target[0].startswith("127.") else target[0].rpartition(".")[0]

            def getsockname(self):
                return next(address for address in own.values() if address.startswith(f"{self.net}.")), 0

        def resolve(host, port, type):
            if not host[0].isdigit() and host not in (hosts or {}):
                raise socket.gaierror
            return [(socket.AF_INET, type, 0, "", (address, port)) for address in (hosts or {}).get(host, [host])]

        monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
        monkeypatch.setattr(
            network, "socket", SimpleNamespace(**vars(socket) | {"socket": Socket, "getaddrinfo": resolve})
        )
        os.environ.update({"MASTER_ADDR": master} if master else {})

    return become


def values(*args):
    return [choice.value for choice in choose_interfaces(*args).values()]


@pytest.mark.parametrize("own_name", ["127.0.1.1", "172.17.0.1", "192.168.1.1"])
def test_the_master_takes_the_network_that_the_others_reach_it_on(node, own_name):
    store = Store()
    node(1, "first", {"first": ["10.0.0.1"]})
    assert values(store, 1, 2) == ["ens2", "ens2", ""]
    node(0, "first", {"first": [own_name]})
    assert values(store, 0, 2) == ["ens2", "ens2", ""]


def test_infiniband_is_preferred_among_the_masters_addresses(node):
    node(1, "first", {"first": ["10.0.0.1", "10.9.0.1"]})
    assert values()[0] == "ib0"


@pytest.mark.parametrize("master", [None, "localhost", "unknown"])
def test_with_no_node_to_aim_at_the_default_route_counts_and_no_bridge(node, tmp_path, master):
    node(0, master, {"localhost": ["127.0.0.1"]})
    assert values()[0] == "eno1"
    (tmp_path / "route").unlink()
    assert values()[0] == "ens2"


def test_a_name_that_begins_another_is_given_to_nccl_exactly(node):
    node(1, "10.0.0.1", ens20="10.5.0")
    assert values()[:2] == ["ens2", "=ens2"]


def test_adapters_that_are_down_or_bonded_are_left_out(node, tmp_path):
    def add(name, *states):
        for port, state in enumerate(states, 1):
            (tmp_path / f"infiniband/{name}/ports/{port}").mkdir(parents=True)
            (tmp_path / f"infiniband/{name}/ports/{port}/state").write_text(f"{state}\n")
        return choose_interfaces()[ADAPTERS]

    node(0)
    assert add("mlx5_bond_0", "4: ACTIVE").value == ""
    assert "mlx5_bond_0, xeth0" in add("xeth0", "4: ACTIVE").reason
    assert add("mlx5_0", "4: ACTIVE", "4: ACTIVE").value == "mlx5_0:1"
    assert add("mlx5_1", "1: DOWN", "4: ACTIVE").value == "mlx5_0:1,mlx5_1:2"
    assert add("mlx5_10", "1: DOWN").value == "=mlx5_0:1,mlx5_1:2"


def test_the_users_values_win_each_on_its_own(node, tmp_path):
    node(1, "10.0.0.1")
    os.environ.update({NCCL: "^docker0,lo", GLOO: ""})
    (tmp_path / "nccl.conf").write_text("# The site's.\nNCCL_IB_HCA==mlx5_4\nNCCL_SOCKET_IFNAME=eno1\n")
    choices = set_interfaces(Store(), 1, 2)
    assert [os.environ[name] for name in (GLOO, NCCL, ADAPTERS)] == ["ens2", "^docker0,lo", "=mlx5_4"]
    assert [choice.yours for choice in choices.values()] == [False, True, True]
    os.environ["IP_INTERFACE"] = "ib0"
    assert values()[:2] == ["ib0", "^docker0,lo"]


def test_nccl_follows_the_users_gloo_interface_without_waiting_for_a_peer(node):
    node(0, "127.0.0.1")
    os.environ[GLOO] = "ib0,eno1"
    assert values(Store(), 0, 16)[:2] == ["ib0,eno1", "ib0,eno1"]


def test_the_last_node_shows_the_master_the_way_even_with_an_interface_of_its_own(node):
    store = Store()
    node(1, "10.0.0.1")
    os.environ[GLOO] = "ens2"
    values(store, 1, 2)
    del os.environ[GLOO]
    node(0, "127.0.0.1")
    assert values(store, 0, 2)[0] == "ens2"


def test_the_loopback_of_an_earlier_job_is_not_taken_for_the_users(node):
    node(1, "10.0.0.1")
    set_interfaces(None, 0, 1)
    assert (os.environ[GLOO], NCCL in os.environ) == ("lo", False)
    set_interfaces(Store(), 1, 2)
    assert os.environ[GLOO] == "ens2"


@pytest.mark.parametrize("variable", [GLOO, "IP_INTERFACE"])
def test_an_interface_that_is_not_there_is_refused(tmp_path, variable):
    train(tmp_path, env={variable: "eth99"}).refused(f"{variable} is 'eth99'", "lo")


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, ("3", "rack1-gpu08")),
        ({"MASTER_ADDR": "10.0.0.1"}, ("3", "10.0.0.1")),
        ({"SLURM_PTY_PORT": "4000"}, (None, None)),
        ({"SLURM_STEP_NUM_TASKS": "24"}, (None, None)),
    ],
)
def test_a_slurm_step_with_a_task_on_each_node_is_one_job(node, more, expected):
    step = {
        "SLURM_STEP_NUM_NODES": "3",
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NODELIST": "rack[1,2]-gpu[08-09],big3",
    }
    os.environ.update(step | more)
    adopt_slurm_step()
    assert (os.environ.get("NNODES"), os.environ.get("MASTER_ADDR")) == expected
