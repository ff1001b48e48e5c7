"""Copies to a GPU that do not make the host wait, which torch does only from pinned memory."""

import torch
from torch import Tensor


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to `device` without waiting for the work queued there."""
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)
