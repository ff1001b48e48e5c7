"""Combinations of hardware and software that are known to go wrong, each with its remedy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from packaging.version import Version


@dataclass(frozen=True)
class Setup:
    profile: str
    versions: Mapping[str, str]
    """Of the installed packages."""
    torch_sees_gpu: bool
    torch_is_rocm: bool
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Finding:
    fatal: bool
    text: str


def findings(setup: Setup) -> Iterator[Finding]:
    versions, amd = setup.versions, setup.profile.startswith(("mi", "strix"))
    if setup.profile != "cpu" and not setup.torch_sees_gpu:
        build = "a ROCm build" if amd and not setup.torch_is_rocm else "a build that matches the driver"
        yield Finding(True, f"There is a GPU, but torch cannot use it. Install {build} (see docs/install.md).")
    if "triton" not in versions:
        yield Finding(
            True, "Triton is missing, and Megatron-Core imports it even on a CPU. Install your torch's Triton."
        )
    elif setup.profile in ("h100", "h200") and Version("3.4") <= Version(versions["triton"]) < Version("3.7.1"):
        yield Finding(
            False,
            f"On Hopper, FLA refuses the backward pass of Mamba2 with Triton {versions['triton']}. It runs "
            "through the slower per-channel kernels instead. Triton 3.7.1 or later avoids that.",
        )
    if versions.get("megatron-core", "").split("+")[0] != "0.21.0":
        yield Finding(True, f"megatron-core is {versions.get('megatron-core', 'missing')}. Install 0.21.0.")
    if Version(versions.get("fla-core", "0")) < Version("0.6.2"):
        yield Finding(setup.profile != "cpu", "FLA is missing or older than 0.6.2. Upgrade flash-linear-attention.")
    if setup.profile == "strix_halo":
        yield Finding(False, "Strix Halo may report memory that cannot be allocated. State memory_budget_gib.")
        if any(
            "expandable_segments:True" in value for name, value in setup.environment.items() if "ALLOC_CONF" in name
        ):
            yield Finding(False, "Some Strix Halo builds reject expandable_segments. Unset it if torch fails to start.")
    if setup.environment.get("PYTORCH_TUNABLEOP_TUNING", "0") != "0":
        yield Finding(
            False, "TunableOp tunes every new shape for the whole run. Unset PYTORCH_TUNABLEOP_TUNING for MoE."
        )
    if setup.environment.get("TRITON_INTERPRET") == "1":
        yield Finding(True, "TRITON_INTERPRET is set, and bf16 kernels give garbage in the interpreter. Unset it.")
