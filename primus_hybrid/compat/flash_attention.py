"""torch's FlashAttention over packed documents.

`torch.nn.attention.varlen` wraps the same operator, but is missing from older supported releases and changed its
arguments between the newer ones.
"""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention


def can_run_packed(q: Tensor) -> bool:
    """Whether this device has FlashAttention, with its backward pass, for q [B, S, H, K]."""
    if not q.is_cuda:
        return False
    q = q.transpose(1, 2)
    return can_use_flash_attention(SDPAParams(q, q, q, None, 0.0, True, False))


def can_run_late_queries(q: Tensor, window: int) -> bool:
    """Whether there may be fewer queries than keys. ROCm's kernel counts a window from the first key, not the last."""
    return can_run_packed(q) and not (window and torch.version.hip)


def packed_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, scale: float, window: int = 0
) -> Tensor:
    """Causal attention within each document. q, k and v [tokens, H, K]; offsets [documents + 1] in int32.

    Fewer queries than keys are those of the last tokens: the kernel aligns its mask with the end of each document.
    """
    asking = offsets if len(q) == len(k) else (offsets - (len(k) - len(q))).clamp(min=0)
    dropout, causal, debug_mask = 0.0, True, False
    band = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(
        q, k, v, asking, offsets, min(longest, len(q)), longest, dropout, causal, debug_mask, scale=scale, **band
    )[0]
