"""One kernel interface and its three back ends."""

from collections.abc import Iterable

import torch

from primus_hybrid.compat.quiet import without_unused_packages
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import Kernels

__all__ = ["BACK_ENDS", "Documents", "Kernels", "load_kernels"]

BACK_ENDS = ("reference", "chunked", "fla")


def load_kernels(
    name: str,
    *,
    max_triton_stages: int | None = None,
    hopper_workaround: bool | None = None,
    unfused: Iterable[str] = (),
    keep_scan_states: bool = False,
    fp8: torch.dtype | None = None,
) -> Kernels:
    """The back end called `name`. FLA and Triton are imported only for "fla", whose autotuning the limit bounds."""
    kernels = _back_end(name, max_triton_stages, hopper_workaround, keep_scan_states)
    kernels.unfused, kernels.fp8 = frozenset(unfused), fp8
    return kernels


def _back_end(name: str, max_triton_stages: int | None, hopper_workaround: bool | None, keep_states: bool) -> Kernels:
    if name == "reference":
        from primus_hybrid.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    if name == "chunked":
        from primus_hybrid.kernels.chunked import ChunkedKernels

        return ChunkedKernels()
    if name == "fla":
        from primus_hybrid.compat import store_hazard, triton_cache, triton_tuning

        triton_cache.share_between_ranks()
        store_hazard.guard_compiles()
        triton_tuning.configure_autotuning(max_triton_stages)
        with without_unused_packages():
            from primus_hybrid.kernels.gpu.backend import FlaKernels

        return FlaKernels(hopper_workaround, keep_states)
    raise UserError(f"There are no kernels called {name!r}. Choose one of: {', '.join(BACK_ENDS)}.")
