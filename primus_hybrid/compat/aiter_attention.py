"""The attention of AITER, AMD's library of kernels, where it is installed."""

import importlib.util
from functools import cache

import torch
from torch import Tensor

from primus_hybrid.errors import RunError

ARCHITECTURES = ("gfx942", "gfx950")
WIDEST_HEAD = 256


@cache
def has_aiter(device: torch.device) -> bool:
    """It is not imported here: that takes long, and can fail."""
    return (
        device.type == "cuda"
        and torch.version.hip is not None
        and torch.cuda.get_device_properties(device).gcnArchName.split(":")[0] in ARCHITECTURES
        and importlib.util.find_spec("aiter") is not None
    )


def can_run_aiter(q: Tensor, width: int) -> bool:
    return q.dtype == torch.bfloat16 and width <= WIDEST_HEAD and has_aiter(q.device)


def aiter_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, offsets: Tensor | None, longest: int) -> Tensor:
    """Causal attention for q [B, S, H, K], k and v [B, S, groups, K]: in whole rows, or between int32 `offsets`."""
    # Its backward pass needs `return_lse`, and takes its assembly kernels only if it need not be deterministic.
    settings = {"softmax_scale": scale, "causal": True, "deterministic": False, "return_lse": True}
    try:
        aiter = importlib.import_module("aiter")
        if offsets is None:
            return aiter.flash_attn_func(q, k, v, **settings)[0]
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out = aiter.flash_attn_varlen_func(*tokens, offsets, offsets, longest, longest, **settings)[0]
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:  # It builds its kernels on first use, and exits if that fails.
        raise RunError(
            f"AITER is installed, but its attention failed: {type(error).__name__}: {error}\n"
            "Add 'unfused=[aiter]' to take torch's attention."
        ) from error
    return out.unflatten(0, q.shape[:2])
