"""Compares a back end's outputs and gradients with the reference, on the device that will train."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from primus_hybrid.errors import UserError
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.full_size import NOT_BY_TOKEN, FullSize
from primus_hybrid.kernels.interface import Kernels
from primus_hybrid.kernels.reference import ReferenceKernels
from primus_hybrid.kernels.samples import (
    OPERATIONS,
    Call,
    HeadSizes,
    Samples,
    binding_window,
    packed_documents,
    with_cast_error,
)
from primus_hybrid.kernels.uses import Use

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


def _length(parts: Iterable[Tensor]) -> Tensor:
    return torch.stack([part.norm() for part in parts]).norm()


def relative_error(actual: Tensor, expected: Tensor, stray: Tensor | float = 0) -> float:
    """The length of the difference, and of `stray`, over the length of `expected`."""
    if actual.shape != expected.shape:
        return torch.inf
    # In parts, because a model's output matrix in fp64 would take gigabytes.
    left, right = (x.flatten().split(1 << 24) for x in (actual, expected))
    difference = _length(a.double() - b.double() for a, b in zip(left, right, strict=True))
    error = (difference + stray) / _length(part.double() for part in right).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def output_and_gradients(call: Call, kernels: Kernels, d_out: Tensor) -> list[Tensor]:
    """The output, then the gradient of each of the call's leaves."""
    with torch.enable_grad():
        out = call.run(kernels)
    return [out.detach(), *map(with_cast_error, torch.autograd.grad(out, call.leaves(), d_out.to(out.dtype)))]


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


def check_errors(name: str, tolerance: float, errors: Callable[[], dict[str, float]]) -> KernelCheck:
    """The worst of the errors, by tensor, that running a kernel gives."""
    try:
        found = errors()
    except (UserError, torch.OutOfMemoryError):  # The micro-batch is too large; the kernel is not at fault.
        raise
    except Exception as error:  # A kernel that does not compile here is a finding, and the others are still checked.
        return KernelCheck(name, torch.inf, tolerance, f"{type(error).__name__}: {error}")
    detail = max(found, key=found.__getitem__)
    return KernelCheck(name, found[detail], tolerance, detail)


def check_call(name: str, call: Call, kernels: Kernels, tolerance: float) -> KernelCheck:
    d_out, expected = expectation(call)

    def errors() -> dict[str, float]:
        pairs = enumerate(zip(output_and_gradients(call, kernels, d_out), expected, strict=True))
        return {f"gradient {index}" if index else "output": relative_error(*pair) for index, pair in pairs}

    return check_errors(name, tolerance, errors)


def _check_late_queries(use: Use, kernels: Kernels, device: torch.device) -> KernelCheck:
    """Attention with fewer queries than keys. Every batch has other lengths, so only the heads are the use's."""
    given, documents = dict(use.arguments), Documents.whole_rows(1, LENGTH, device)
    (heads, key_dim), (groups, value_dim) = use.input.shape[2:], given["v"].shape[2:]
    documents.starts[0, 3 * LENGTH // 4] = True
    samples = Samples(documents, use.input.dtype, HeadSizes(heads, groups, key_dim, value_dim))
    q, *others = samples.attention(binding_window(given["window"], LENGTH)).arguments
    call = Call("attention", (q.detach()[:, LENGTH // 3 :].requires_grad_(), *others))
    return check_call(f"{use}, with earlier keys", call, kernels, tolerance_for(device, use.input.dtype))


def check_use(use: Use, kernels: Kernels, device: torch.device) -> KernelCheck:
    """Checks the very kernels that this use launches, forward and backward."""
    if use.method == "attention" and use.input.shape[1] < dict(use.arguments)["k"].shape[1]:
        return _check_late_queries(use, kernels, device)
    sample = FullSize(use, device)
    d_out, (right_out, *right_gradients) = expectation(sample.part)
    by_token = d_out.dim() > 0  # The loss is one sum, in which the other tokens weigh nothing.

    def errors() -> dict[str, float]:
        out, *gradients = output_and_gradients(sample.call, kernels, sample.spread(d_out) if by_token else d_out)
        # Any output that is not finite makes this NaN.
        found = {"output": relative_error(sample.take(out) if by_token else out, right_out, (out * 0).sum())}
        for name, actual, right in zip(sample.leaf_names, gradients, right_gradients, strict=True):
            part, stray = (actual, 0.0) if name in NOT_BY_TOKEN else (sample.take(actual), sample.elsewhere(actual))
            found[f"gradient of {name}"] = relative_error(part, right, stray)
        return found

    types = [x.dtype for x in sample.call.leaves()]
    return check_errors(str(use), max(tolerance_for(device, dtype) for dtype in types), errors)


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
    for name, sizes in operations.items():
        for pack in packed:
            documents = (packed_documents if pack else Documents.whole_rows)(*(micro_batch or (ROWS, LENGTH)), device)
            call = OPERATIONS[name](Samples(documents, dtype, sizes))
            sees_documents = any(argument is documents for argument in call.arguments)
            label = f"{name}, packed" if pack and sees_documents else name
            if micro_batch:
                yield replace(check_use(Use.of(call.method, *call.arguments), kernels, device), name=label)
            else:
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

    The names may map to head sizes. With a `micro_batch` of (rows, length), the kernels run at that size and the
    reference on a few of its tokens. The random state is left alone.
    """
    return list(iter_checks(kernels, device, dtype, operations, packed, micro_batch))
