"""What every fast back end must do. `test_kernel_triton.py` runs this file again on FLA's kernels, interpreted.

The interpreter is slow, so it leaves out the cases marked `chunked_only`. Any new case runs there too.
"""

import os
from itertools import product

import pytest
import torch

from primus_hybrid.compat import triton_offline
from primus_hybrid.kernels import Documents, load_kernels
from primus_hybrid.kernels.check import (
    check_in_pieces,
    expectation,
    output_and_gradients,
    relative_error,
    tolerance_for,
)
from primus_hybrid.kernels.fp8 import EmulatedFp8
from primus_hybrid.kernels.samples import OPERATIONS, Call, HeadSizes, KernelSamples, packed_documents

CPU = torch.device("cpu")
SIZES = HeadSizes(heads=2, key_heads=1, key_dim=16, value_dim=32)
SCANS = ["kda", "gdn", "state_space"]
MIXING = [*SCANS, "causal_conv_bias", "conv_split", "rotate_adjacent", "attention"]
FUSED = ["conv_split", "conv_split_bias", "rotate_adjacent", "rotate_halves", "add_rms_norm", "norm_then_silu_gate"]
INTERPRETED_LENGTHS = {"kda": (1, 65), "gdn": (3, 64), "state_space": (1, 63), "attention": ()}
INTERPRETED_DECAYS = {"kda": (-1000.0, "by channel"), "gdn": (0.0, -30.0), "state_space": (-5.0,)}
"""In the interpreter each length and decay comes with some scan, and none but "by token" with all."""


def bf16_cases():
    for operation in OPERATIONS:
        yield pytest.param(operation, marks=pytest.mark.hopper_workaround if operation == "state_space" else ())


def length_cases():
    lengths = (1, 3, 63, 64, 65)
    for operation, length in product(MIXING, lengths):
        interpreted = length in INTERPRETED_LENGTHS.get(operation, lengths)
        yield pytest.param(operation, length, marks=() if interpreted else pytest.mark.chunked_only)


def decay_cases():
    for operation, decay in product(SCANS, (0.0, -5.0, -30.0, -1000.0, "by channel", "by token")):
        interpreted = decay == "by token" or decay in INTERPRETED_DECAYS[operation]
        marks = [] if interpreted else [pytest.mark.chunked_only]
        if (operation, decay) == ("state_space", "by channel"):
            marks.append(pytest.mark.hopper_workaround)
        yield pytest.param(operation, decay, marks=marks)


@pytest.fixture(scope="module")
def kernels():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return load_kernels("chunked")
    triton_offline.interpret()
    if target := os.environ.get("TEST_TRITON_TARGET"):
        triton_offline.pose_as(triton_offline.TARGETS[target])
    kernels = load_kernels("fla")
    kernels.broadcast_decay = "TEST_BROADCAST_DECAY" in os.environ
    return kernels


def sample(operation, documents, dtype=torch.float32, sizes=SIZES, seed=0):
    return OPERATIONS[operation](KernelSamples(documents, dtype, sizes, seed))


def assert_matches(kernels, call, dtype=torch.float32):
    d_out, expected = expectation(call)
    for index, (actual, wanted) in enumerate(zip(output_and_gradients(call, kernels, d_out), expected, strict=True)):
        tolerance = tolerance_for(CPU, dtype)
        if (kernels.name, call.method, index) == ("fla", "state_space", 3):
            # Mamba2's `a` sums the decay's gradient, which FLA gets from differences that nearly cancel. Its error
            # lies between 5e-6 and 2e-4, by the seed and the processor.
            tolerance = max(tolerance, 1e-3)
        assert relative_error(actual, wanted) <= tolerance, (call.method, index)


def assert_matches_or_vanishes(kernels, call):
    """Gradients of a decay that leaves nothing are 0, so they are measured against the size of the output."""
    d_out, expected = expectation(call, torch.float64)
    # FLA gets this one gradient as a running sum of differences that nearly cancel, which costs it a digit.
    by_running_sum = {"delta_rule": 4, "state_space": 3}.get(call.method) if kernels.name == "fla" else None
    for index, (actual, wanted) in enumerate(zip(output_and_gradients(call, kernels, d_out), expected, strict=True)):
        tolerance = 1e-3 if index == by_running_sum else 1e-4
        assert actual.isfinite().all()
        assert (actual - wanted).norm() <= tolerance * max(wanted.norm(), 0.1 * expected[0].norm())


@pytest.mark.parametrize("operation", OPERATIONS)
def test_packed_fp32(kernels, operation):
    assert_matches(kernels, sample(operation, packed_documents(1, 72, CPU, (1, 3, 66))))


@pytest.mark.each_vendor
@pytest.mark.parametrize("operation", list(bf16_cases()))
def test_packed_bf16(kernels, operation):
    call = sample(operation, packed_documents(2, 70, CPU, (3, 67, 70)), torch.bfloat16)
    assert_matches(kernels, call, torch.bfloat16)
    assert call.run(kernels).dtype == call.run(load_kernels("reference")).dtype


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.each_vendor)], ids=str)
@pytest.mark.parametrize("operation", [*SCANS[:2], pytest.param("state_space", marks=pytest.mark.hopper_workaround)])
def test_a_scan_goes_on_from_its_final_state(kernels, operation, dtype):
    length = 134 if dtype == torch.float32 else 20
    call = sample(operation, Documents.whole_rows(2 if length < 64 or kernels.name != "fla" else 1, length, CPU), dtype)
    check = check_in_pieces(operation, call, kernels, tolerance_for(CPU, dtype))
    assert check.ok, check


@pytest.mark.parametrize(("operation", "length"), list(length_cases()))
def test_any_length(kernels, operation, length):
    assert_matches_or_vanishes(kernels, sample(operation, Documents.whole_rows(2 if length < 64 else 1, length, CPU)))


@pytest.mark.parametrize(
    "sizes",
    [HeadSizes(4, 2, 24, 12), pytest.param(HeadSizes(1, 1, 32, 32), marks=pytest.mark.chunked_only)],
    ids=["grouped", "single"],
)
@pytest.mark.parametrize("operation", [*SCANS, *FUSED, "attention", "gate_then_norm", "skip_gate_norm", "kda_gated"])
def test_head_sizes(kernels, operation, sizes):
    assert_matches(kernels, sample(operation, packed_documents(2, 20, CPU, (7, 33)), sizes=sizes))


@pytest.mark.parametrize(("operation", "decay"), list(decay_cases()))
def test_any_decay(kernels, operation, decay):
    call = sample(operation, Documents.whole_rows(1, 70, CPU))
    target = call.arguments[1 if operation == "state_space" else 3].detach()
    levels = torch.tensor([-0.01, -1000.0, 0.0, -5.0, -30.0])
    if decay == "by channel":
        log_decay = levels[torch.arange(target[0, 0].numel()) % 5].view_as(target[0, 0]).expand_as(target)
    elif decay == "by token":
        chances = torch.tensor([10.0, 1, 10, 1, 1])
        draws = chances.multinomial(target.numel(), True, generator=torch.Generator().manual_seed(0))
        log_decay = levels[draws].view_as(target)
    else:
        log_decay = torch.full_like(target, decay)
    if operation == "state_space":
        rate = log_decay.amin((0, 1))
        call.arguments[2].detach().copy_(rate)
        target.copy_((log_decay / rate).nan_to_num(1.0))
    else:
        target.copy_(log_decay)
    assert_matches_or_vanishes(kernels, call)


@pytest.mark.parametrize("operation", [*MIXING, "attention_windowed"])
def test_documents_are_isolated(kernels, operation):
    """Replacing one document changes no bit of the next, which sends it no gradient and equals itself alone."""
    first, length = 37, 70
    documents = packed_documents(1, length, CPU, (first, length))
    call, other = sample(operation, documents), sample(operation, documents, seed=1)
    by_token = [torch.is_tensor(x) and x.shape[:2] == (1, length) for x in call.arguments]
    out = call.run(kernels)[:, first:]
    inputs = [x for x, token in zip(call.arguments, by_token, strict=True) if token]
    assert not any(gradient[:, :first].any() for gradient in torch.autograd.grad(out.square().sum(), inputs))

    with torch.no_grad():
        for x, replacement, token in zip(call.arguments, other.arguments, by_token, strict=True):
            if token:
                x[:, :first] = replacement[:, :first]
        assert torch.equal(call.run(kernels)[:, first:], out)
        alone = [x[:, first:] if token else x for x, token in zip(call.arguments, by_token, strict=True)]
        whole = Documents.whole_rows(1, length - first, CPU)
        alone = Call(call.method, tuple(whole if x is documents else x for x in alone)).run(kernels)
    assert relative_error(out.detach(), alone) < 1e-5


@pytest.mark.parametrize("taps", [1, 2, 7])
def test_fused_convolution_over_many_tiles_and_other_widths(kernels, taps, monkeypatch):
    if kernels.name == "fla":
        monkeypatch.setattr("primus_hybrid.kernels.gpu.convolution.RUN", 5)
    call = sample("conv_split", packed_documents(1, 270, CPU, (1, 28, 2, 200)), sizes=HeadSizes(1, 1, 128, 8))
    x, weight, *others = call.arguments
    weight = torch.rand(len(weight), taps, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert_matches(kernels, Call(call.method, (x, weight, *others)))


def test_fused_norm_with_several_tiles_a_program(kernels, monkeypatch):
    if kernels.name == "fla":
        monkeypatch.setattr("primus_hybrid.kernels.gpu.tiles.processors", lambda device: 1)
    for operation in ("add_rms_norm", "norm_then_sigmoid_gate", "skip_gate_norm"):
        assert_matches(kernels, sample(operation, Documents.whole_rows(1, 37, CPU), sizes=HeadSizes(3, 1, 8, 96)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fused_fp8_casts(kernels, monkeypatch, dtype):
    """In fp32, so that one value which is rounded the other way fails it."""
    monkeypatch.setattr(kernels, "fp8", dtype)
    if kernels.name == "fla":
        monkeypatch.setattr("primus_hybrid.kernels.gpu.fp8.TritonFp8.product", EmulatedFp8.product)
    samples = KernelSamples(Documents.whole_rows(1, 70, CPU), torch.float32, HeadSizes(3, 1, 8, 24))
    for call in (samples.fp8_linear(dtype), samples.swiglu(), samples.add_rms_norm(), samples.norm_then_gate("silu")):
        assert_matches(kernels, call)


@pytest.mark.parametrize(("bound", "shift"), [(None, 300), (-5.0, 300), (-5.0, -300), (-12.0, 300)])
def test_fused_decay_at_its_extremes(kernels, bound, shift):
    """Half of the channels are at an end of the range. Beyond -5, FLA's kernels for a bounded decay would overflow."""
    call = KernelSamples(Documents.whole_rows(1, 70, CPU), torch.float32, HeadSizes(1, 1, 16, 16)).gated_kda(bound)
    call.arguments[3].detach()[..., ::2] += shift
    assert_matches_or_vanishes(kernels, call)


@pytest.mark.parametrize("operation", ["kda_gated", "state_space"])
def test_fused_scans_on_the_largest_tiles_that_amd_is_offered(kernels, monkeypatch, operation):
    if kernels.name == "fla":
        from primus_hybrid.compat.triton_tuning import LARGER_TILES, Autotuner

        usual = Autotuner.prune_configs

        def largest(autotuner, arguments):
            return LARGER_TILES.get(autotuner.base_fn.__name__, [])[-1:] or usual(autotuner, arguments)

        monkeypatch.setattr(Autotuner, "prune_configs", largest)
    assert_matches(kernels, sample(operation, Documents.whole_rows(1, 66, CPU), sizes=HeadSizes(1, 1, 128, 128)))


@pytest.mark.hopper_workaround
def test_fused_mamba_scan_leaves_the_skip_to_its_caller(kernels):
    call = sample("state_space", packed_documents(1, 72, CPU, (1, 3, 66)), sizes=HeadSizes(6, 2, 24, 16))
    assert_matches_or_vanishes(kernels, Call(call.method, (*call.arguments[:5], None, call.arguments[6])))


@pytest.mark.parametrize("operation", ["kda_gated", "gdn"])
def test_kept_scan_states(kernels, monkeypatch, operation):
    monkeypatch.setattr(kernels, "keep_states", True, raising=False)
    assert_matches(kernels, sample(operation, packed_documents(1, 72, CPU, (5, 67)), sizes=HeadSizes(1, 1, 16, 16)))


def test_fused_swiglu_passes_a_gradient_exactly_at_its_limit(kernels):
    x = torch.tensor([[40.0, 40.0, 40.0, 40.0, -40.0, 41.0]], requires_grad=True)
    kernels.swiglu(x, 40.0).sum().backward()
    assert x.grad.tolist() == [[40, -40, 40, 40, 40, 0]]


def test_experts_with_no_tokens_at_all(kernels):
    weight, x = torch.ones(3, 16, 8, requires_grad=True), torch.ones(0, 8, requires_grad=True)
    out = kernels.swiglu(kernels.grouped_linear(x, weight, torch.zeros(3, dtype=torch.long)))
    out.sum().backward()
    assert out.shape == (0, 8)
    assert torch.equal(weight.grad, torch.zeros_like(weight))


def test_loss_over_several_slices_ignores_padded_rows(kernels, monkeypatch):
    monkeypatch.setattr("primus_hybrid.kernels.cross_entropy.slice_tokens", lambda *_: 8)
    call = KernelSamples(Documents.whole_rows(1, 21, CPU), torch.float32, SIZES).linear_cross_entropy(50, 64)
    hidden, weight, labels, *_ = call.arguments
    weight.detach()[50:] *= 1000
    assert_matches(kernels, call)
    total, losses = kernels.linear_cross_entropy(*call.arguments)
    assert not torch.autograd.grad(total, weight)[0][50:].any()
    expected = torch.nn.functional.cross_entropy(hidden @ weight[:50].T, labels, reduction="none")
    torch.testing.assert_close(losses, expected.detach())
    with torch.no_grad():
        assert torch.equal(kernels.linear_cross_entropy(*call.arguments)[1], losses)
