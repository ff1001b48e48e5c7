"""Compiling Triton kernels for a GPU that is not there."""

from typing import Any

from primus_hybrid.compat.triton_offline import GpuTarget, pose_as, skip_autotuning


def compile_only(target: GpuTarget) -> list[Any]:
    """Makes each launch compile its kernel for `target` and run nothing. The returned list collects the binaries."""
    from triton.runtime.jit import JITFunction

    binaries, launch = [], JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        binaries.append(launch(kernel, *args, **{**kwargs, "warmup": True}))

    JITFunction.run = run
    skip_autotuning()
    pose_as(target)
    return binaries
