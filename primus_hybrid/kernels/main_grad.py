"""Adding a weight's gradient straight to the optimizer's fp32 buffer, without a tensor of its own."""

from functools import cache

import torch
from torch import Tensor


def offer_main_grad(weight: Tensor) -> None:
    """Lets backward passes add to the weight's `main_grad` themselves. They then hand autograd None."""
    vars(weight)["offered_grad"] = vars(weight)["main_grad"]


def main_grad_of(weight: Tensor) -> Tensor | None:
    """Ask in the forward pass: a saved tensor may come back as another object."""
    return vars(weight).get("offered_grad") if weight.requires_grad else None


@cache
def _has_widening_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this build of torch adds a 16-bit matrix product into an fp32 matrix in one call."""
    ones = torch.ones(16, 16, device=device, dtype=dtype)
    total = ones.float()
    try:
        torch.addmm(total, ones.T, ones, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 17).all())


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda and _has_widening_product(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)
