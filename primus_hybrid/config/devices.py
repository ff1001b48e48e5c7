"""Which devices this machine has, found without importing torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

GIB = 1 << 30
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    profile: str


def _visible(devices: list[Device], *variables: str) -> list[Device]:
    for variable in variables:
        if (listed := os.environ.get(variable)) is not None:
            entries = [entry.strip() for entry in listed.split(",") if entry.strip() not in ("", "-1")]
            # An entry that is no index is a UUID, and stands for one more device of the same kind.
            indices = [int(entry) if entry.isdigit() else 0 for entry in entries]
            return [devices[index] for index in indices if index < len(devices)]
    return devices


def _nvidia_gpus() -> list[Device]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True)
    devices = []
    for line in answer.stdout.splitlines() if answer.returncode == 0 else []:
        name, _, mebibytes = line.rpartition(", ")
        profile = next((known for known in ("h100", "h200") if known in name.lower()), "generic")
        # A GPU that shares the host's memory reports none of its own.
        devices.append(Device(name, int(mebibytes) << 20 if mebibytes.isdigit() else host_memory(), profile))
    return _visible(devices, "CUDA_VISIBLE_DEVICES")


def _properties(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in (line.split() for line in path.read_text().splitlines())}


def _amd_gpus() -> list[Device]:
    devices = []
    for node in sorted(KFD_NODES.glob("*"), key=lambda node: int(node.name)):
        try:
            version = _properties(node / "properties").get("gfx_target_version", 0)
        except OSError:
            continue  # A container may not read the GPUs that it was not given.
        if version:
            memory = sum(_properties(bank)["size_in_bytes"] for bank in node.glob("mem_banks/*/properties"))
            arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            instinct = "mi325x" if memory > 224 * GIB else "mi300x" if memory > 160 * GIB else "generic"
            profile = {"gfx942": instinct, "gfx950": "mi355x", "gfx1151": "strix_halo"}.get(arch, "generic")
            devices.append(Device(f"AMD {arch}", memory, profile))
    return _visible(_visible(devices, "ROCR_VISIBLE_DEVICES"), "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@cache
def visible_gpus() -> list[Device]:
    return _nvidia_gpus() or _amd_gpus()


def host_memory() -> int:
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    total = psutil.virtual_memory().total
    return total if limit == "max" else min(total, int(limit))


def detected_profile() -> str:
    return visible_gpus()[0].profile if visible_gpus() else "cpu"
