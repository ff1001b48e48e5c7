"""The device under test: what it is, how fast it multiplies matrices, and whether its kernels are right."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config
from primus_hybrid.config.schema import ParallelConfig
from primus_hybrid.kernels import Kernels, load_kernels
from primus_hybrid.kernels.check import KernelCheck, check_kernels
from primus_hybrid.kernels.host import tune_process
from primus_hybrid.planning.machine import kernel_backend, runs_on_gpu
from primus_hybrid.simulation import is_simulated

PACKAGES = ("primus-hybrid", "torch", "megatron-core", "flash-linear-attention", "transformers", "transformer-engine")


def open_device(config: Config) -> torch.device:
    """The device, set up as our trainer sets it up."""
    if runs_on_gpu(config):
        return torch.device("cuda", torch.cuda.current_device())
    tune_process()
    return torch.device("cpu")


def open_kernels(config: Config) -> Kernels:
    """Those that training takes with this config."""
    hardware = config.hardware
    return load_kernels(
        kernel_backend(config),
        max_triton_stages=hardware.max_triton_stages,
        hopper_workaround=hardware.hopper_workaround,
        unfused=config.training.unfused,
    )


def activation_type(config: Config) -> torch.dtype:
    return torch.float32 if config.training.precision == "fp32" else torch.bfloat16


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    synchronise = torch.get_device_module(device).synchronize
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], device: torch.device, at_least: float = 1.0) -> float:
    """Of at least three timings that fill `at_least` seconds, after one call that compiles and warms up."""
    work()
    # A GPU gets a queue of calls, as in training, so that the wait at the end is not charged to each.
    calls = 1 if device.type == "cpu" else 10
    timings: list[float] = []
    while len(timings) < 3 or sum(timings) < at_least:
        timings.append(seconds_for(lambda: [work() is None for _ in range(calls)], device))
    return statistics.median(timings) / calls


def matmul_tflops(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 1024
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / median_seconds(lambda: torch.mm(left, right.T, out=out), device) / 1e12


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def describe(config: Config, precisions: list[str]) -> dict[str, Any]:
    device = open_device(config)
    # Of two copies of a package, the one that is imported is the first on the path.
    installed = {(found.name or "").lower().replace("_", "-"): found for found in [*metadata.distributions()][::-1]}
    versions = {name: package.version for name, package in installed.items() if name in PACKAGES or "triton" in name}
    types = {"fp32": torch.float32, "bf16": torch.bfloat16}
    timed = {} if is_simulated() else {name: dtype for name, dtype in types.items() if name in precisions}
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else _processor(),
        "profile": config.hardware.profile,
        "threads": torch.get_num_threads(),
        "load_average": os.getloadavg()[0],
        "versions": {"python": platform.python_version(), **versions, "torch": torch.__version__},
        "matmul_tflops": {name: matmul_tflops(device, dtype) for name, dtype in timed.items()},
    }


def _as_json(checks: list[KernelCheck]) -> list[dict[str, Any]]:
    return [asdict(check) | {"ok": check.ok, "error": min(check.error, 1e30)} for check in checks]


def check_operations(config: Config, operations: list[str]) -> list[dict[str, Any]]:
    device = open_device(config)
    return _as_json(check_kernels(open_kernels(config), device, activation_type(config), operations))


def check_model_kernels(config: Config) -> list[dict[str, Any]]:
    """The kernels that this model trains with, as one process would call them on its micro-batch."""
    import_megatron(cpu=not runs_on_gpu(config))
    from primus_hybrid.model import kernel_check
    from primus_hybrid.model.runtime import start_runtime

    config.parallel = ParallelConfig()
    if config.training.micro_batch_size == "auto":
        config.training.micro_batch_size = 1
    return _as_json(kernel_check.check_model_kernels(config, start_runtime(config)))
