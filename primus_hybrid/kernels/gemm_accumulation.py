"""Adding the result of a 16-bit GEMM to an fp32 matrix, in one call (fp32 accumulation) or in two.

One call saves a pass over the matrix. On ROCm, though, TunableOp tunes only the plain GEMM, and a GEMM that is
a little slower costs more than that pass. So there the two forms are timed for each shape.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from primus_hybrid.compat.vendor import takes_amd_kernels

Form = Callable[[Tensor, Tensor, Tensor], None]
TIMED_CALLS = 5
TOLERANCE = 1e-2
"""Between the forms, of which the plain one rounds its product to 16 bits."""


def in_one_call(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def in_two_calls(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(left @ right)


@cache
def has_one_call(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this build of torch has that form."""
    ones = torch.ones(16, 16, device=device, dtype=dtype)
    total = ones.float()
    try:
        in_one_call(total, ones.T, ones)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 17).all())


def _seconds(form: Form, total: Tensor, left: Tensor, right: Tensor) -> float:
    """Of the quickest call, after one in which the library chooses its kernel."""
    times = []
    for _ in range(1 + TIMED_CALLS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        form(total, left, right)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def _one_call_wins(total: Tensor, left: Tensor, right: Tensor) -> bool:
    """It must be the quicker, and agree with the plain product. It runs twice, to show that it adds."""
    scratch = torch.zeros_like(total)
    in_one_call(scratch, left, right)
    in_one_call(scratch, left, right)
    size = scratch.norm()
    if not scratch.sub_(left @ right, alpha=2).norm() <= TOLERANCE * size:
        return False
    return _seconds(in_one_call, scratch, left, right) < _seconds(in_two_calls, scratch, left, right)


@dataclass
class Choices:
    one_call: dict[str, bool] = field(default_factory=dict)
    """By the shapes and strides of the factors. A shape that was never timed takes two calls."""
    is_timing: bool = False

    def form_for(self, total: Tensor, left: Tensor, right: Tensor) -> Form:
        if not (left.is_cuda and has_one_call(left.device, left.dtype)):
            return in_two_calls
        if not takes_amd_kernels():
            return in_one_call
        key = " @ ".join(f"{x.dtype} {list(x.shape)} by {list(x.stride())}" for x in (left, right))
        if self.is_timing and key not in self.one_call:
            self.one_call[key] = _one_call_wins(total, left, right)
        return in_one_call if self.one_call.get(key) else in_two_calls


CHOICES = Choices()
"""Of this process, as TunableOp's are."""
