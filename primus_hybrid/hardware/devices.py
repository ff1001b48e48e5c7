"""Which devices this machine has, found without importing torch."""

import ctypes
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from primus_hybrid.hardware.memory import host_memory

GIB = 1 << 30
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
DRIVER_FILES = (Path("/dev/kfd"), Path("/dev/dxg"))
"""AMD's, and that of any GPU under WSL."""
_ASK_TORCH = """
import torch
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    gpu = torch.cuda.get_device_properties(index)
    print("gpu", gpu.name, gpu.total_memory, gpu.gcnArchName if torch.version.hip else "", sep="\\t")
"""


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    profile: str


def _visible(devices: list[Device], *variables: str) -> list[Device]:
    for variable in variables:
        listed = os.environ.get(variable)
        if listed is not None:
            entries = [entry.strip() for entry in listed.split(",") if entry.strip() not in ("", "-1")]
            # An entry that is no index is a UUID, and stands for one more device of the same kind.
            indices = [int(entry) if entry.isdigit() else 0 for entry in entries]
            return [devices[index] for index in indices if index < len(devices)]
    return devices


def _nvidia_gpu(name: str, memory_bytes: int) -> Device:
    return Device(name, memory_bytes, next((known for known in ("h100", "h200") if known in name.lower()), "generic"))


def _nvidia_gpus() -> list[Device] | None:
    """None if `nvidia-smi` is missing or fails."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode:
        return None
    lines = (line.rpartition(", ") for line in answer.stdout.splitlines())
    # A GPU that shares the host's memory reports none of its own.
    devices = [_nvidia_gpu(name, int(size) << 20 if size.isdigit() else host_memory()) for name, _, size in lines]
    return _visible(devices, "CUDA_VISIBLE_DEVICES")


def _has_a_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return any(path.exists() for path in DRIVER_FILES)
    return True


def _gpus_of_torch() -> list[Device]:
    """Asked in another process, because the profile's variables must be set before torch starts in this one."""
    answer = subprocess.run([sys.executable, "-P", "-c", _ASK_TORCH], capture_output=True, text=True)
    lines = (line.split("\t")[1:] for line in answer.stdout.splitlines() if line.startswith("gpu\t"))
    return [
        _amd_gpu(arch.split(":")[0], int(size)) if arch.startswith("gfx") else _nvidia_gpu(name, int(size))
        for name, size, arch in lines
    ]


def _amd_gpu(arch: str, memory: int) -> Device:
    instinct = "mi325x" if memory > 224 * GIB else "mi300x" if memory > 160 * GIB else "generic"
    profile = {"gfx942": instinct, "gfx950": "mi355x", "gfx1151": "strix_halo"}.get(arch, "generic")
    return Device(f"AMD {arch}", memory, profile)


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
            devices.append(_amd_gpu(arch, memory))
    return _visible(_visible(devices, "ROCR_VISIBLE_DEVICES"), "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@cache
def visible_gpus() -> list[Device]:
    """A container may have a driver but neither `nvidia-smi` nor AMD's list of devices. Only torch knows then."""
    nvidia = _nvidia_gpus()
    return nvidia or _amd_gpus() or (_gpus_of_torch() if nvidia is None and _has_a_driver() else [])


def detected_profile() -> str:
    return visible_gpus()[0].profile if visible_gpus() else "cpu"
