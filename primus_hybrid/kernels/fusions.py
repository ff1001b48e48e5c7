"""Whether a run takes one of the Triton kernels that are no operation of `Kernels`."""

from primus_hybrid.kernels.interface import Kernels


def is_fused(kernels: Kernels, fusion: str) -> bool:
    return kernels.name == "fla" and fusion not in kernels.unfused
