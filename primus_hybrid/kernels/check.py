"""Compares a back end's outputs and gradients with the reference, on the device that will train."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.errors import UserError
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.full_size import NOT_BY_TOKEN, FullSize
from primus_hybrid.kernels.interface import SCANS, SCANS_FROM_STATES, Kernels
from primus_hybrid.kernels.layouts import layouts_of
from primus_hybrid.kernels.reference import ReferenceKernels
from primus_hybrid.kernels.samples import (
    OPERATIONS,
    Call,
    HeadSizes,
    KernelSamples,
    binding_window,
    packed_documents,
    with_cast_error,
)
from primus_hybrid.kernels.uses import Use

ROWS, LENGTH = 2, 150
"""More than two of any back end's chunks, and a multiple of none."""
BLOCK_TOKENS = 256
"""Each run of so many tokens is held to the tolerance, so that a fault in a few is not lost among the others."""
ELEMENTS_AT_ONCE = 1 << 24
"""A model's output matrix in fp64, or a micro-batch's activations in fp32, would take gigabytes."""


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


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The length of the difference over the length of `expected`."""
    if actual.shape != expected.shape:
        return torch.inf
    left, right = (x.flatten().split(ELEMENTS_AT_ONCE) for x in (actual, expected))
    difference = _length(a.double() - b.double() for a, b in zip(left, right, strict=True))
    error = difference / _length(part.double() for part in right).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def _worst_block_error(actual: Tensor, sample: Tensor, source: Tensor) -> float:
    """The largest relative error of a block of `actual` [tokens, ...], which should equal `sample[source]`.

    A block whose values are small is measured against the average block.
    """
    if actual.shape[1:] != sample.shape[1:]:
        return torch.inf
    actual, sample = actual.reshape(len(actual), -1), sample.reshape(len(sample), -1)
    step = max(ELEMENTS_AT_ONCE // max(sample.shape[1], 1), 1)
    pairs = zip(actual.split(step), source.split(step), strict=True)
    differences = torch.cat([(part - sample[index]).square().sum(1) for part, index in pairs])
    by_token = torch.stack([differences, sample.square().sum(1)[source]])
    wrong, right = F.pad(by_token, (0, -len(source) % BLOCK_TOKENS)).view(2, -1, BLOCK_TOKENS).sum(2)
    errors = (wrong / torch.maximum(right, right.mean()).clamp(min=1e-30)).sqrt()
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def output_and_gradients(call: Call, kernels: Kernels, d_out: Tensor) -> list[Tensor]:
    """The output, then the gradient of each of the call's leaves."""
    with torch.enable_grad():
        out = call.run(kernels)
    return [out.detach(), *map(with_cast_error, torch.autograd.grad(out, call.leaves(), d_out.to(out.dtype)))]


def _output_gradient(out: Tensor) -> Tensor:
    """One that bf16 holds exactly. It is noise plus the output itself.

    With noise alone, a gradient that is one sum over all tokens could come out near 0 by chance, and its rounding would
    look like a fault.
    """
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return (noise + out.detach() / out.detach().square().mean().sqrt().clamp(min=1e-30)).bfloat16().to(out.dtype)


@torch.enable_grad()
def expectation(call: Call, dtype: torch.dtype = torch.float32) -> tuple[Tensor, list[Tensor]]:
    """A gradient for the output, and the reference's `output_and_gradients` for it."""
    call = call.to(dtype)
    out = call.run(ReferenceKernels())
    d_out = _output_gradient(out)
    return d_out, [out.detach(), *torch.autograd.grad(out, call.leaves(), d_out)]


def _sums_over_repeats(full: FullSize, out: Tensor, d_out: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """The gradients of weights and the like, to which each token of the sample adds as often as it is repeated."""
    counts = full.repeats.counts

    def gradients(weights: Tensor) -> tuple[Tensor, ...]:
        weighted = (full.sample_by_token(d_out).movedim(0, -1) * weights.to(d_out)).movedim(-1, 0)
        return torch.autograd.grad(out, leaves, weighted.reshape(out.shape), retain_graph=True)

    if full.use.method != "fp8_linear":
        return list(gradients(counts))
    # A gradient times a count would round otherwise in FP8, so the tokens of each count take a pass of their own.
    passes = [[count * it for it in gradients(counts == count)] for count in counts.unique().tolist()]
    return [torch.stack(parts).sum(0) for parts in zip(*passes, strict=True)]


@torch.enable_grad()
def _expectation_of_repeats(full: FullSize) -> tuple[Tensor, dict[str, Tensor]]:
    """A gradient for the sample's output, and the reference's "output" and gradients by name.

    Those that have a value for each token are the sample's. The others are those of the whole call.
    """
    call = full.sample.to(torch.float32)
    out, leaves = call.run(ReferenceKernels()), dict(zip(full.leaf_names, call.leaves(), strict=True))
    d_out, is_loss = _output_gradient(out), out.dim() == 0
    if not is_loss:
        d_out = full.sample_by_token(d_out)[full.repeats.phase.to(out.device)].view(out.shape)
    right = dict(zip(leaves, torch.autograd.grad(out, call.leaves(), d_out, retain_graph=True), strict=True))
    if is_loss:  # Its sample's tokens are weighted by their counts already.
        right["hidden"] /= full.repeats.counts.to(out)[:, None]
    elif shared := {name: leaf for name, leaf in leaves.items() if name in NOT_BY_TOKEN}:
        right |= zip(shared, _sums_over_repeats(full, out, d_out, list(shared.values())), strict=True)
    return d_out, {"output": out.detach(), **right}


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
    samples = KernelSamples(documents, use.input.dtype, HeadSizes(heads, groups, key_dim, value_dim))
    q, *others = samples.attention(binding_window(given["window"], LENGTH)).arguments
    call = Call("attention", (q.detach()[:, LENGTH // 3 :].requires_grad_(), *others))
    return check_call(f"{use}, with earlier keys", call, kernels, tolerance_for(device, use.input.dtype))


@torch.no_grad()
def check_in_pieces(name: str, call: Call, kernels: Kernels, tolerance: float) -> KernelCheck:
    """A scan of whole rows as decoding makes it, from one state to the next. One piece is a single token."""
    exact, reference, length = call.to(torch.float32), ReferenceKernels(), call.arguments[0].shape[1]
    right_output, (_, right_state) = exact.run(reference), exact.run_in_pieces(reference, [length])

    def errors() -> dict[str, float]:
        output, state = call.run_in_pieces(kernels, [length // 2, 1, length - length // 2 - 1])
        return {"output": relative_error(output, right_output), "final state": relative_error(state, right_state)}

    return check_errors(name, tolerance, errors)


def _check_scan_from_state(use: Use, kernels: Kernels, device: torch.device) -> KernelCheck:
    """Every pass has other rows and lengths, so only the heads are the use's."""
    given, is_delta = dict(use.arguments), use.method == "delta_rule_from"
    keys, values = (given["k"], given["v"]) if is_delta else (given["b"], given["x"])
    sizes = HeadSizes(values.shape[2], keys.shape[2], keys.shape[3], values.shape[3])
    samples = KernelSamples(Documents.whole_rows(ROWS, LENGTH, device), values.dtype, sizes)
    call = samples.delta_rule(len(given["log_decay"].shape) == 4) if is_delta else samples.state_space()
    return check_in_pieces(str(use), call, kernels, tolerance_for(device, values.dtype))


def _errors_at_full_size(full: FullSize, kernels: Kernels) -> Callable[[], dict[str, float]]:
    """The reference runs now, and the kernel when the result is called."""
    d_sample, right = _expectation_of_repeats(full)
    names, labels = ["output", *full.leaf_names], ["output", *(f"gradient of {name}" for name in full.leaf_names)]
    # A scan sums in a fixed order, so only a race can change a bit. The exception is a GPU's library of products.
    repeats_its_bits = full.use.method in SCANS and (kernels.name == "fla" or full.device.type == "cpu")

    def error(name: str, actual: Tensor) -> float:
        if name in NOT_BY_TOKEN or actual.dim() == 0:
            return relative_error(actual, right[name])
        return _worst_block_error(full.by_token(actual), full.sample_by_token(right[name]), full.source)

    def errors() -> dict[str, float]:
        d_out = full.repeated(d_sample.bfloat16()) if d_sample.dim() else d_sample
        results = output_and_gradients(full.call, kernels, d_out)
        found = {label: error(name, actual) for label, name, actual in zip(labels, names, results, strict=True)}
        if repeats_its_bits:
            again = output_and_gradients(full.call, kernels, d_out)
            for label, first, second in zip(labels, results, again, strict=True):
                if (first != second).any():
                    found[f"{label} differs from run to run"] = torch.inf
        return found

    return errors


def check_use(use: Use, kernels: Kernels, device: torch.device) -> KernelCheck:
    """Checks the very kernels that this use launches, forward and backward."""
    if use.method == "attention" and use.input.shape[1] < dict(use.arguments)["k"].shape[1]:
        return _check_late_queries(use, kernels, device)
    if use.method in SCANS_FROM_STATES:
        return _check_scan_from_state(use, kernels, device)

    def check(documents: Documents | None) -> KernelCheck:
        full = FullSize(use, documents, device)
        tolerance = max(tolerance_for(device, x.dtype) for x in full.call.leaves())
        return check_errors(str(use), tolerance, _errors_at_full_size(full, kernels))

    return max(map(check, layouts_of(use, device)), key=lambda it: it.error)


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
            call = OPERATIONS[name](KernelSamples(documents, dtype, sizes))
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

    The names may map to head sizes. With a `micro_batch` of (rows, length), the kernels run at that size on
    repeats of a sample, and the reference on the sample. The random state is left alone.
    """
    return list(iter_checks(kernels, device, dtype, operations, packed, micro_batch))
