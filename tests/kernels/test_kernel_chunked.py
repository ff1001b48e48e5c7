"""What the chunked kernels promise beyond conformance: accuracy, repeatability and linear cost."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from primus_hybrid.kernels import Documents, cache_blocks, load_kernels
from primus_hybrid.kernels.check import expectation, output_and_gradients, relative_error
from primus_hybrid.kernels.chunked import channel_decay
from primus_hybrid.kernels.samples import OPERATIONS, Call, HeadSizes, KernelSamples, packed_documents

CPU = torch.device("cpu")
KERNELS = load_kernels("chunked")
SCANS = ["kda", "gdn", "state_space"]


def sample(operation, documents, dtype=torch.float32):
    return OPERATIONS[operation](KernelSamples(documents, dtype, HeadSizes(4, 2, 16, 8)))


def worst_error(call):
    d_out, expected = expectation(call, torch.float64)
    return max(relative_error(*pair) for pair in zip(output_and_gradients(call, KERNELS, d_out), expected, strict=True))


class Traffic(TorchDispatchMode):
    """The sizes in bytes of what each operator returns."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.sizes += [x.numel() * x.element_size() for x in tree_leaves(result) if torch.is_tensor(x)]
        return result


def traffic(call):
    with Traffic() as mode:
        torch.autograd.grad(call.run(KERNELS).sum(), call.leaves())
    return mode.sizes


@pytest.mark.parametrize("operation", OPERATIONS)
def test_hand_written_gradients_are_exact_in_fp64(operation, monkeypatch):
    monkeypatch.setattr(channel_decay, "CPU_SEGMENT_ELEMENTS", 2 * 64 * 64)  # Three segments.
    monkeypatch.setattr(cache_blocks, "BLOCK_VALUES", 2**12)
    assert worst_error(sample(operation, packed_documents(2, 150, CPU, (3, 140, 200))).to(torch.float64)) < 1e-12


@pytest.mark.parametrize("operation", SCANS)
def test_fp32_is_accurate_to_its_rounding(operation):
    assert worst_error(sample(operation, packed_documents(1, 300, CPU, (31, 1, 260)))) < 1e-6


@pytest.mark.parametrize("operation", ["causal_conv", "causal_conv_bias"])
def test_onednns_convolution_keeps_documents_apart(operation):
    """Only fp32 takes that path. Some documents are shorter than the filter."""
    assert worst_error(sample(operation, packed_documents(2, 50, CPU, (1, 2, 40, 7)))) < 1e-6


@pytest.mark.parametrize("operation", SCANS)
def test_a_scan_without_gradients_gives_the_same_bits(operation):
    """It then overwrites one state, where training keeps that of every chunk."""
    call = sample(operation, packed_documents(2, 100, CPU))
    constants = (x.detach() if torch.is_tensor(x) else x for x in call.arguments)
    assert torch.equal(Call(call.method, tuple(constants)).run(KERNELS), call.run(KERNELS))


def test_rows_that_fill_whole_pages_are_spread_without_a_trace():
    samples = KernelSamples(Documents.whole_rows(1, 300, CPU), torch.float32, HeadSizes())
    gates = torch.randn(300, 1, 1024, generator=torch.Generator().manual_seed(0)).requires_grad_()
    for call in (samples.linear_cross_entropy(1024, 1024, width=8), Call("swiglu", (gates,))):
        assert worst_error(call) < 1e-6


@pytest.mark.parametrize("decay", [-5.0, -30.0])
@pytest.mark.parametrize("operation", ["kda", "gdn"])
def test_even_tiny_decay_gradients_keep_their_digits(operation, decay):
    call = sample(operation, Documents.whole_rows(1, 70, CPU))
    call.arguments[3].detach().fill_(decay)
    assert worst_error(call) < 1e-5


@pytest.mark.parametrize("operation", ["kda", "gdn"])
def test_identical_keys_and_no_decay(operation):
    """The hardest system to solve: a run of one repeated token, each overwriting the last."""
    call = sample(operation, Documents.whole_rows(1, 100, CPU))
    _, k, _, log_decay, beta = (x.detach() for x in call.leaves())
    k.copy_(k[:, :1].clone())
    log_decay.zero_()
    beta.fill_(0.999)
    d_out, expected = expectation(call, torch.float64)
    # Next to nothing survives a token, so the decay's gradient all but vanishes; the output gives the scale.
    for actual, wanted in zip(output_and_gradients(call, KERNELS, d_out), expected, strict=True):
        assert (actual - wanted).norm() < 1e-5 * max(wanted.norm(), expected[0].norm())


@pytest.mark.parametrize("operation", ["kda", "gdn"])
def test_a_row_and_a_head_do_not_depend_on_their_neighbours(operation):
    documents = packed_documents(3, 100, CPU)
    call = sample(operation, documents)
    d_out, _ = expectation(call)
    whole = output_and_gradients(call, KERNELS, d_out)

    def share(x):
        return x[1:2, :, x.shape[2] // 2 :]

    arguments = (*(share(x).detach().requires_grad_() for x in call.leaves()), Documents(documents.starts[1:2], CPU))
    part = output_and_gradients(Call(call.method, arguments), KERNELS, share(d_out))
    assert max(relative_error(x, share(y)) for x, y in zip(part, whole, strict=True)) < 1e-6


@pytest.mark.parametrize("operation", OPERATIONS)
def test_repeats_bit_for_bit_and_leaves_its_inputs_alone(operation):
    call = sample(operation, packed_documents(2, 64, CPU))
    out = call.run(KERNELS)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    inputs = [d_out, *call.leaves()]
    before = [x.detach().clone() for x in inputs]
    first = [out, *torch.autograd.grad(out, call.leaves(), d_out, retain_graph=True)]
    assert all(map(torch.equal, first[1:], torch.autograd.grad(out, call.leaves(), d_out)))
    assert all(map(torch.equal, first, output_and_gradients(call, KERNELS, d_out)))
    assert all(map(torch.equal, before, inputs))


@pytest.mark.parametrize("operation", [*SCANS, "causal_conv"])
def test_work_is_linear_in_length(operation):
    short, long = (sum(traffic(sample(operation, Documents.whole_rows(1, length, CPU)))) for length in (256, 2560))
    assert long < 10.5 * short


@pytest.mark.parametrize("lengths", [(1024,), (1000, 24)], ids=["whole", "packed"])
def test_attention_never_builds_the_scores(lengths):
    assert max(traffic(sample("attention", packed_documents(1, 1024, CPU, lengths)))) < 1000 * 1000


def test_a_large_vocabulary_adds_far_less_than_its_logits():
    tokens = 2048

    def peak(vocabulary):
        samples = KernelSamples(Documents.whole_rows(1, tokens, CPU), torch.float32, HeadSizes())
        call = samples.linear_cross_entropy(vocabulary, vocabulary, width=8)
        with torch.profiler.profile(profile_memory=True) as profile:
            call.run(KERNELS).backward()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max()

    assert 0 < peak(131072) - peak(8192) < tokens * 131072 * 4 / 10


def test_the_weight_gradient_accumulates_in_fp32(monkeypatch):
    """512 equal terms: a bf16 sum would stop growing half way."""
    monkeypatch.setattr("primus_hybrid.kernels.cross_entropy.slice_tokens", lambda *_: 1)
    hidden, weight = torch.ones(512, 8).bfloat16(), torch.zeros(2, 8).bfloat16().requires_grad_()
    KERNELS.linear_cross_entropy(hidden, weight, torch.zeros(512).long(), torch.ones(512), 2)[0].backward()
    assert weight.grad[:, 0].tolist() == [-256, 256]


def check_vocabulary_share(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for vocabulary in (50, 20):  # With 20, the second rank holds only padding.
        call = KernelSamples(Documents.whole_rows(1, 200, CPU), torch.float32, HeadSizes()).linear_cross_entropy(
            vocabulary, 64
        )
        hidden, weight, *rest = call.arguments
        expected = output_and_gradients(call, load_kernels("reference"), torch.tensor(0.7))
        for name in ("reference", "chunked"):
            share = weight.detach().chunk(2)[rank].requires_grad_()
            part = Call(call.method, (hidden, share, *rest, dist.group.WORLD))
            total, d_hidden, d_share = output_and_gradients(part, load_kernels(name), torch.tensor(0.7))
            dist.all_reduce(d_hidden)
            torch.testing.assert_close([total, d_hidden, d_share], [*expected[:2], expected[2].chunk(2)[rank]])
    dist.destroy_process_group()


def test_the_loss_over_a_split_vocabulary(tmp_path):
    mp.spawn(check_vocabulary_share, args=(tmp_path / "store",), nprocs=2)
