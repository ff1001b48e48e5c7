"""Compares a back end's outputs and gradients with the reference, on the device that will train."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from primus_hybrid.errors import UserError
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import Kernels
from primus_hybrid.kernels.reference import ReferenceKernels
from primus_hybrid.kernels.samples import OPERATIONS, Call, HeadSizes, Samples, packed_documents

ROWS, LENGTH = 2, 150
"""More than two of any back end's chunks, and a multiple of none."""


@dataclass(frozen=True)
class KernelCheck:
    name: str
    error: float
    """The largest relative error among the output and the gradients; infinite if the kernel raised or gave a NaN."""
    tolerance: float
    detail: str
    """Which tensor had that error, or what the kernel raised."""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def tolerance_for(device: torch.device, dtype: torch.dtype) -> float:
    """A few times the rounding of `dtype`. On a GPU, Triton multiplies fp32 matrices with a 10-bit mantissa."""
    if dtype.itemsize == 2:
        return 3e-2
    return 1e-4 if device.type == "cpu" else 1e-2


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The length of the difference over the length of `expected`."""
    if actual.shape != expected.shape:
        return torch.inf
    error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def output_and_gradients(call: Call, kernels: Kernels, d_out: Tensor) -> list[Tensor]:
    """The output, then the gradient of each of the call's leaves."""
    with torch.enable_grad():
        out = call.run(kernels)
    return [out.detach(), *torch.autograd.grad(out, call.leaves(), d_out.to(out.dtype))]


def expectation(call: Call, dtype: torch.dtype = torch.float32) -> tuple[Tensor, list[Tensor]]:
    """A gradient for the output that bf16 holds exactly, and the reference's `output_and_gradients` for it.

    It is noise plus the output itself. With noise alone, a gradient that is one sum over all tokens could come out
    near 0 by chance, and its rounding would look like a fault.
    """
    call = call.to(dtype)
    with torch.enable_grad():
        out = call.run(ReferenceKernels())
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    d_out = (noise + out.detach() / out.detach().square().mean().sqrt().clamp(min=1e-30)).bfloat16().to(dtype)
    gradients = torch.autograd.grad(out, call.leaves(), d_out.to(out.dtype))
    return d_out, [out.detach(), *gradients]


@dataclass(frozen=True)
class _Enlarged(Call):
    """A call on one short row, run as the beginning of the last row of a whole micro-batch of its own copies."""

    documents: Documents
    micro_batch: tuple[int, int]

    def run(self, kernels: Kernels) -> Tensor:
        (rows, length), short = self.micro_batch, self.documents.length
        documents = Documents.whole_rows(rows, length, self.documents.device)
        documents.starts[-1, :short] = self.documents.starts[0]

        def enlarge(x: Any) -> Any:
            if isinstance(x, Tensor) and x.dim() > 2 and x.shape[:2] == (1, short):
                return x.repeat(rows, -(-length // short), *[1] * (x.dim() - 2))[:, :length]
            return documents if x is self.documents else x

        return Call(self.method, tuple(map(enlarge, self.arguments))).run(kernels)[-1:, :short]


def check_call(name: str, call: Call, kernels: Kernels, tolerance: float) -> KernelCheck:
    d_out, expected = expectation(call)
    try:
        actual = output_and_gradients(call, kernels, d_out)
        errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    except (UserError, torch.OutOfMemoryError):  # The micro-batch is too large; the kernel is not at fault.
        raise
    except Exception as error:  # A kernel that does not compile here is a finding, and the others are still checked.
        return KernelCheck(name, torch.inf, tolerance, f"{type(error).__name__}: {error}")
    worst = errors.index(max(errors))
    return KernelCheck(name, errors[worst], tolerance, f"gradient {worst}" if worst else "output")


def iter_checks(
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    operations: Iterable[str] | Mapping[str, HeadSizes] | None = None,
    packed: tuple[bool, ...] = (False, True),
    micro_batch: tuple[int, int] | None = None,
) -> Iterator[KernelCheck]:
    """`check_kernels`, one result at a time."""
    if not isinstance(operations, Mapping):
        operations = dict.fromkeys(OPERATIONS if operations is None else operations, HeadSizes())
    if unknown := sorted(set(operations) - set(OPERATIONS)):
        raise UserError(f"There is no kernel check called {unknown[0]!r}. Choose from: {', '.join(OPERATIONS)}.")
    shape = (1, min(ROWS * LENGTH, micro_batch[1])) if micro_batch else (ROWS, LENGTH)
    for name, sizes in operations.items():
        for pack in packed:
            documents = (packed_documents if pack else Documents.whole_rows)(*shape, device)
            call = OPERATIONS[name](Samples(documents, dtype, sizes))
            sees_documents = any(argument is documents for argument in call.arguments)
            if micro_batch and call.method not in ("grouped_linear", "linear_cross_entropy"):
                call = _Enlarged(call.method, call.arguments, documents, micro_batch)
            label = f"{name}, packed" if pack and sees_documents else name
            yield check_call(label, call, kernels, tolerance_for(device, dtype))
            if not sees_documents:
                break


def check_kernels(
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    operations: Iterable[str] | Mapping[str, HeadSizes] | None = None,
    packed: tuple[bool, ...] = (False, True),
    micro_batch: tuple[int, int] | None = None,
) -> list[KernelCheck]:
    """Checks the named `OPERATIONS` (all by default), on whole rows and on packed documents.

    Before training, map the names to the model's own head sizes and give its `micro_batch` as (rows, length). FLA
    chooses kernels by the size of the input, and keeps what it tuned on the first one: this way the check sees the
    kernels that will train, while the slow reference still runs on a few tokens. The random state is left alone.
    """
    return list(iter_checks(kernels, device, dtype, operations, packed, micro_batch))
