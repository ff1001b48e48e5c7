"""Which network interfaces gloo and NCCL or RCCL use. Nothing here imports torch, runs a program or sends a packet.

Left alone, gloo listens on the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
"""

import contextlib
import ipaddress
import json
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

from primus_hybrid.errors import UserError

GLOO, NCCL, ADAPTERS = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"
OURS = "PRIMUS_CHOSEN_NETWORK"
"""Holds the values that we set, so that a later job of this program does not take them for the user's."""
INFINIBAND = Path("/sys/class/infiniband")
ROUTES = Path("/proc/net/route")
NCCL_FILES = ("~/.nccl.conf", "~/.rccl.conf", "/etc/nccl.conf", "/etc/rccl.conf")
LOCAL_BRIDGES = ("docker", "br-", "virbr", "veth", "cni", "flannel", "podman", "lxc", "lxd")


class Store(Protocol):
    """The part of torch's store that the nodes need here. `get` waits for its key."""

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...


@dataclass(frozen=True)
class Choice:
    value: str
    """Empty where the library is left to choose."""
    yours: bool
    reason: str


def _addresses() -> dict[str, list[str]]:
    """Of each interface that has one."""
    found = {
        name: [
            entry.address.partition("%")[0] for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _holder(address: str) -> str | None:
    """The interface that has this address, or None if it is another machine's."""
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    return next((name for name, addresses in _addresses().items() if address in addresses), None)


def _route(host: str) -> tuple[str, str] | None:
    """This machine's address on the way to `host`, and the host's. Of several ways, InfiniBand's comes first."""
    routes = []
    with contextlib.suppress(socket.gaierror, UnicodeError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            # Connecting a datagram socket only asks the kernel for the route.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                routes.append((probe.getsockname()[0].partition("%")[0], str(target[0])))
    return min(routes, key=lambda ends: (":" in ends[0], not (_holder(ends[0]) or "").startswith("ib")), default=None)


def _main_interface() -> tuple[str, str]:
    """For want of another node to aim at."""
    names = [name for name in _addresses() if name != "lo" and not name.startswith(LOCAL_BRIDGES)]
    rows = [line.split() for line in ROUTES.read_text().splitlines()[1:]] if ROUTES.exists() else []
    if defaults := [(int(row[6]), row[0]) for row in rows if row[1] == row[7] == "00000000" and row[0] in names]:
        return min(defaults)[1], "It has the default route."
    return (names[0], "It is the first that has an address.") if names else ("lo", "No other has an address.")


def _interface(store: Store | None, is_last: bool) -> tuple[str, str]:
    """The interface that leads to the other nodes, and the reason."""
    host = os.environ.get("MASTER_ADDR", "")
    route = _route(host) if host else None
    if store is not None and is_last:
        store.set("network/peer", route[0] if route else "")
    if gloo := _stated(GLOO):
        return gloo.value, "It is the one that you gave gloo."
    if route and _holder(route[1]):
        # The master's own name says nothing about the way out of it. The last rank is on another node.
        if store is not None and (host := store.get("network/peer").decode()):
            route = _route(host)
        elif _holder(route[1]) == "lo":
            route = None
    if route and (name := _holder(route[0])):
        return name, f"It leads to {host}."
    return _main_interface()


def _for_nccl(chosen: list[str], present: Iterable[str]) -> str:
    """NCCL takes a name as a prefix unless the list starts with `=`, so mlx5_1 would bring in mlx5_10."""
    names = tuple(entry.partition(":")[0] if entry not in present else entry for entry in chosen)
    is_ambiguous = any(other not in names and other.startswith(names) for other in present)
    return ("=" if is_ambiguous else "") + ",".join(chosen)


def _adapters() -> Choice:
    """The first active port of each adapter. Bonded and `eth0` adapters usually serve storage, and are left out."""
    present, chosen = sorted(path.name for path in INFINIBAND.glob("*")), []
    for name in present:
        states = (INFINIBAND / name).glob("ports/*/state")
        active = [int(state.parent.name) for state in states if "ACTIVE" in state.read_text()]
        if active and "bond" not in name and "eth0" not in name:
            chosen.append(f"{name}:{min(active)}")
    if chosen:
        return Choice(_for_nccl(chosen, present), False, "These adapters are active and not bonded.")
    found = f"Each of {', '.join(present)} is down, bonded or for storage" if present else "There is no RDMA adapter"
    return Choice("", False, f"{found}, so the library chooses.")


def _stated(name: str) -> Choice | None:
    value = os.environ.get(name)
    if value and value != json.loads(os.environ.get(OURS, "{}")).get(name):
        return Choice(value, True, "Yours.")
    # A variable of ours would beat the library's own files.
    for file in filter(None, (os.environ.get("NCCL_CONF_FILE"), *NCCL_FILES)) if name.startswith("NCCL_") else ():
        with contextlib.suppress(OSError):
            for line in Path(os.path.expanduser(file)).read_text(errors="replace").splitlines():
                if line.startswith(f"{name}="):
                    return Choice(line.partition("=")[2].strip(), True, f"Yours, from {file}.")
    if name != ADAPTERS and (value := os.environ.get("IP_INTERFACE")):
        return Choice(value, True, "Yours, from IP_INTERFACE.")
    return None


def choose_interfaces(store: Store | None = None, rank: int = 0, ranks: int = 1) -> dict[str, Choice]:
    """The three variables for a job on several nodes. With a store, every rank of the job must call this."""
    name, reason = _interface(store, rank == ranks - 1)
    return {
        GLOO: _stated(GLOO) or Choice(name, False, reason),
        NCCL: _stated(NCCL) or Choice(_for_nccl(name.split(","), _addresses()), False, reason),
        ADAPTERS: _stated(ADAPTERS) or _adapters(),
    }


def refuse_unknown_interface() -> None:
    """gloo takes whole names only, and answers a wrong one with a stack trace."""
    choice, present = _stated(GLOO), _addresses()
    if choice and not all(name in present for name in choice.value.split(",")):
        variable = GLOO if os.environ.get(GLOO) == choice.value else "IP_INTERFACE"
        raise UserError(
            f"{variable} is {choice.value!r}, but the interfaces of {socket.gethostname()} that have an address are "
            f"{', '.join(present)}. Name one of them, or unset it."
        )


def set_interfaces(store: Store | None, rank: int, ranks: int) -> dict[str, Choice]:
    """Sets what the user has not. Every rank calls this before it forms a process group."""
    refuse_unknown_interface()
    if ranks == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
        choices = {GLOO: _stated(GLOO) or Choice("lo", False, "The job has one node.")}
    else:
        choices = choose_interfaces(store, rank, ranks)
    new = {name: choice.value for name, choice in choices.items() if choice.value not in ("", os.environ.get(name))}
    os.environ.update(new | {OURS: json.dumps(json.loads(os.environ.get(OURS, "{}")) | new)})
    return choices
