"""Adding a weight's gradient straight to the optimizer's fp32 buffer, without a tensor of its own."""

from torch import Tensor

from primus_hybrid.kernels.gemm_accumulation import CHOICES


def offer_main_grad(weight: Tensor) -> None:
    """Lets backward passes add to the weight's `main_grad` themselves. They then hand autograd None."""
    vars(weight)["offered_grad"] = vars(weight)["main_grad"]


def main_grad_of(weight: Tensor) -> Tensor | None:
    """Ask in the forward pass: a saved tensor may come back as another object."""
    return vars(weight).get("offered_grad") if weight.requires_grad else None


def accumulate_gemm(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        CHOICES.form_for(total, left, right)(total, left, right)
