"""What a config's hardware section means on this machine: device, back ends, memory budget and environment."""

import importlib.util
import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from packaging.version import Version

from primus_hybrid.config import Config
from primus_hybrid.config.files import passed_on
from primus_hybrid.config.layers import ENVIRONMENT
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import GIB, visible_gpus
from primus_hybrid.hardware.memory import host_memory
from primus_hybrid.hardware.topology import Topology


@dataclass(frozen=True)
class Budget:
    bytes: int
    source: str

    def __str__(self) -> str:
        return f"{self.bytes / GIB:.3g} GiB ({self.source})"


def runs_on_gpu(config: Config) -> bool:
    return config.hardware.profile != "cpu" and bool(visible_gpus())


def requested_topology(config: Config, nproc: int | None) -> Topology:
    return Topology.requested(len(visible_gpus()) if runs_on_gpu(config) else 0, nproc)


def device_name(config: Config) -> str:
    return visible_gpus()[0].name if runs_on_gpu(config) else "CPU"


def kernel_backend(config: Config) -> str:
    if config.training.kernel_backend != "auto":
        return config.training.kernel_backend
    return config.hardware.kernels if runs_on_gpu(config) else "chunked"


def interprets_kernels(config: Config) -> bool:
    """Whether the GPU's kernels run on the CPU, in Triton's interpreter."""
    return kernel_backend(config) == "fla" and not runs_on_gpu(config) and os.environ.get("TRITON_INTERPRET") == "1"


def uses_transformer_engine(config: Config) -> bool:
    """`auto` is left only in a run of version 0.1.0, which took Transformer Engine wherever it could."""
    installed = importlib.util.find_spec("transformer_engine") is not None
    return config.training.transformer_impl != "local" and installed and runs_on_gpu(config)


def plans_for_transformer_engine(config: Config) -> bool:
    """For a plan, which may be for another machine."""
    return config.training.transformer_impl == "transformer_engine" or uses_transformer_engine(config)


def uses_hopper_workaround(config: Config) -> bool:
    """What the kernels will decide, for the config's hardware with the Triton that is installed here."""
    hardware = config.hardware
    if hardware.hopper_workaround is not None:
        return hardware.hopper_workaround
    if not re.search(r"\bG?H\d", device_name(config) if hardware.profile == "generic" else hardware.profile.upper()):
        return False
    return _triton_needs_the_workaround()


@cache
def _triton_needs_the_workaround() -> bool:
    tritons = [found.version for name in ("triton", "pytorch-triton") for found in metadata.distributions(name=name)]
    return any(Version("3.4") <= Version(Version(found).base_version) < Version("3.7.1") for found in tritons[:1])


def check_back_ends(config: Config) -> None:
    if config.training.transformer_impl == "transformer_engine" and not uses_transformer_engine(config):
        raise UserError(
            "transformer_impl=transformer_engine needs a GPU and Transformer Engine (see docs/install.md). "
            "Use transformer_impl=local here."
        )
    if kernel_backend(config) == "fla" and not (runs_on_gpu(config) or interprets_kernels(config)):
        raise UserError(
            "kernel_backend=fla needs a GPU. Use kernel_backend=chunked here, or set TRITON_INTERPRET=1 to run the "
            "GPU's kernels on the CPU, very slowly."
        )


def profile_budget(config: Config, local_ranks: int = 1) -> Budget:
    """Memory for one rank on the config's hardware, which need not be this machine's."""
    hardware = config.hardware
    if hardware.memory_budget_gib:
        return Budget(int(hardware.memory_budget_gib * GIB), "stated by memory_budget_gib")
    if hardware.profile == "cpu" or (hardware.detected and hardware.profile != "strix_halo") or not hardware.memory_gib:
        return _reported_budget(config, local_ranks)
    return Budget(int(hardware.memory_gib * GIB), f"the {hardware.profile} profile")


def machine_budget(config: Config, local_ranks: int) -> Budget:
    """Memory for one rank of a run that starts here."""
    if config.hardware.memory_budget_gib or runs_on_gpu(config):
        return profile_budget(config, local_ranks)
    return _reported_budget(config, local_ranks)


def _reported_budget(config: Config, local_ranks: int) -> Budget:
    if runs_on_gpu(config):
        return Budget(min(gpu.memory_bytes for gpu in visible_gpus()), "reported by the GPU")
    shared = f", shared by {local_ranks} ranks" if local_ranks > 1 else ""
    return Budget(host_memory() // local_ranks, f"reported by this machine{shared}")


def environment_of(config: Config) -> dict[str, str]:
    """What the `hardware` section adds to the environment. It refuses a reference to a variable that is not set."""
    if not (ENVIRONMENT in config.stated or runs_on_gpu(config)):
        return {}
    has_experts, added = "E" in config.model.pattern.symbols, {}
    for name, variable in config.hardware.environment.items():
        # torch also reads its allocator's settings under two older names.
        names = (name, name.replace("_ALLOC", "_CUDA_ALLOC"), name.replace("_ALLOC", "_HIP_ALLOC"))
        if not (variable.dense_only and has_experts) and not any(known in os.environ for known in names):
            added[name] = passed_on(name, variable.value)
    return added


def exports_of(config: Config) -> dict[str, str]:
    """The same for a Primus file's variables."""
    return {name: passed_on(name, value) for name, value in config.exports.items() if name not in os.environ}


def apply_environment(config: Config) -> None:
    """Sets the config's variables. Call before torch starts. A variable that the user has set always wins."""
    os.environ.update(exports_of(config))
    os.environ.update(environment_of(config))  # After those, which may hide the GPUs.
