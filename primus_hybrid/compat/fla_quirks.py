"""What calling FLA safely needs to know about its insides."""

from functools import lru_cache
from typing import Any

import torch
from fla import utils
from fla.ops.utils import cumsum, index
from torch import Tensor

CHUNK = 64
"""Tokens, in all of FLA's scans."""
WARP_SIZE = 64 if utils.IS_AMD else 32


def processors(device: torch.device) -> int:
    """The GPU's streaming multiprocessors or compute units; 1 in the interpreter."""
    return utils.get_multiprocessor_count(device.index or 0)


def scalar_decay_is_miscompiled() -> bool:
    """Triton from 3.4 to 3.7.0 gives wrong gradients on Hopper for FLA's `simple_gla`, so FLA refuses to run it."""
    return utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1


class _HostOffsets(Tensor):
    """FLA derives a table of chunks from the host's offsets, and moves it with a `.to` that waits for the device.

    Whatever is derived from a tensor of this class has this class too, and moves without waiting.
    """

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        plain = self.as_subclass(Tensor)
        if len(args) != 1 or not isinstance(like := args[0], Tensor):
            return plain.to(*args, **kwargs)
        plain = plain.to(like.dtype)
        return (plain.pin_memory() if like.is_cuda else plain).to(like.device, non_blocking=True)


@lru_cache(maxsize=8)
def boundaries(offsets: Tensor, host_offsets: Tensor) -> dict[str, Tensor]:
    """FLA's arguments for packed documents. It caches its tables by identity, so every layer gets the same objects."""
    on_host = vars(offsets)["on_host"] = host_offsets.as_subclass(_HostOffsets)
    return {"cu_seqlens": offsets, "cu_seqlens_cpu": on_host}


def _chunks_from_the_host(offsets: Tensor, chunk_size: int) -> Tensor:
    return index.prepare_chunk_indices(offsets, chunk_size, cu_seqlens_cpu=getattr(offsets, "on_host", None))


def keep_running_sums_from_waiting() -> None:
    """`chunk_gla` does not hand its table of chunks to its running sum, which then reads the offsets from the GPU."""
    cumsum.prepare_chunk_indices = _chunks_from_the_host
