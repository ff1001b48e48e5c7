"""Triton without a GPU: interpreting kernels on the CPU, or posing as a GPU that is not there.

Either mode takes over the process and must be chosen before Triton is imported.
"""

import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch


@dataclass(frozen=True)
class GpuTarget:
    backend: str
    arch: str | int
    warp_size: int
    shared_memory: int


TARGETS = {
    "gfx942": GpuTarget("hip", "gfx942", 64, 65536),
    "gfx950": GpuTarget("hip", "gfx950", 64, 163840),
    "sm90": GpuTarget("cuda", 90, 32, 232448),
}


LAUNCHES_EVERY_CANDIDATE = False
"""For a tool that compiles them all."""


def skip_autotuning() -> None:
    """Nothing can be timed, so each kernel takes the candidate of a run without tuning."""
    from triton.runtime.autotuner import Autotuner

    def run(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
        configs = autotuner.prune_configs(kwargs)
        for config in configs if LAUNCHES_EVERY_CANDIDATE else configs[:1]:
            autotuner.fn.run(*args, **kwargs, **config.all_kwargs())

    Autotuner.run = run
    os.environ["PRIMUS_AUTOTUNE"] = "1" if LAUNCHES_EVERY_CANDIDATE else "0"


def pose_as(target: GpuTarget) -> None:
    """Imports FLA as it would be on `target`, since it picks kernels and block sizes by vendor."""
    import triton
    from triton.backends.compiler import GPUTarget

    properties = {"max_shared_mem": target.shared_memory, "multiprocessor_count": 4}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(target.backend, target.arch, target.warp_size),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    for name, answer in {"get_device_name": "", "get_device_capability": (9, 0), "device_count": 1}.items():
        mock.patch.object(torch.cuda, name, return_value=answer).start()
    import fla  # noqa: F401


def interpret() -> None:
    """Makes kernels run on CPU tensors, slowly."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton was imported before its interpreter was chosen.")
    os.environ["TRITON_INTERPRET"] = "1"
    from primus_hybrid.compat import triton_interpreter

    triton_interpreter.repair()
    skip_autotuning()
