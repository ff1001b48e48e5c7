"""The check before step 1 passes good kernels and catches each kind of bad one."""

import pytest
import torch

from primus_hybrid.errors import UserError
from primus_hybrid.kernels import Documents, load_kernels
from primus_hybrid.kernels.check import check_kernels, check_use, expectation
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.layouts import layouts_of
from primus_hybrid.kernels.samples import OPERATIONS, HeadSizes, KernelSamples, packed_documents
from primus_hybrid.kernels.uses import Use

CPU = torch.device("cpu")


def failures(kernels, dtype=torch.bfloat16):
    return {check.name: check.detail for check in check_kernels(kernels, CPU, dtype, ["gdn"]) if not check.ok}


def test_good_kernels_pass_without_touching_the_random_state():
    state = torch.get_rng_state()
    checks = check_kernels(load_kernels("chunked"), CPU, torch.float32, {"kda": HeadSizes(2, 2, 8, 8)})
    assert [(check.name, check.ok) for check in checks] == [("kda", True), ("kda, packed", True)]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("factor", [0.9, torch.nan])
def test_a_wrong_gradient_behind_a_right_output_is_caught(factor):
    class Wrong(ChunkedKernels):
        def delta_rule(self, q, k, v, log_decay, beta, documents):
            log_decay = log_decay.clone()
            log_decay.register_hook(lambda gradient: gradient * factor)
            return super().delta_rule(q, k, v, log_decay, beta, documents)

    assert failures(Wrong()) == {"gdn": "gradient 4", "gdn, packed": "gradient 4"}


def test_state_that_crosses_documents_is_caught():
    class Leaky(ChunkedKernels):
        def delta_rule(self, *arguments):
            return super().delta_rule(*arguments[:-1], Documents.whole_rows(*arguments[-1].starts.shape, CPU))

    assert list(failures(Leaky())) == ["gdn, packed"]


@pytest.mark.parametrize("length", [5, 1330])
def test_every_kernel_can_be_checked_at_the_size_of_a_micro_batch(length):
    operations = dict.fromkeys(OPERATIONS, HeadSizes(2, 1, 8, 8))
    checks = check_kernels(load_kernels("chunked"), CPU, torch.float32, operations, (True,), (3, length))
    assert len(checks) == len(OPERATIONS) and [check for check in checks if not check.ok] == []


@pytest.mark.parametrize(("window", "length", "earlier"), [(1, 420, 0), (1, 420, 100), (11, 7, 0)])
def test_any_window_passes_when_it_is_applied_and_fails_when_it_is_not(window, length, earlier):
    class Unbounded(ChunkedKernels):
        def attention(self, q, k, v, scale, documents, window=0):
            return super().attention(q, k, v, scale, documents)

    samples = KernelSamples(Documents.whole_rows(1, length, CPU), torch.float32, HeadSizes(2, 1, 8, 8))
    q, *others = samples.attention(window).arguments
    use = Use.of("attention", q[:, earlier:], *others)
    assert [check_use(use, kernels(), CPU).ok for kernels in (ChunkedKernels, Unbounded)] == [True, False]


def test_a_fault_that_only_a_large_batch_meets_is_caught():
    class WrongWhenLarge(ChunkedKernels):
        def delta_rule(self, q, *arguments):
            return super().delta_rule(q, *arguments) * (2 if len(q) > 2 else 1)

    assert not failures(WrongWhenLarge())
    assert not check_kernels(WrongWhenLarge(), CPU, torch.bfloat16, ["gdn"], (False,), (3, 64))[0].ok


def test_a_kernel_that_raises_is_reported():
    class Broken(ChunkedKernels):
        def delta_rule(self, *arguments):
            raise RuntimeError("out of resources")

    assert failures(Broken())["gdn, packed"] == "RuntimeError: out of resources"


def with_wrong_tokens(method, place):
    """Kernels whose `method` is twice what it should be at this place of its output, and right elsewhere."""

    def wrong(self, *arguments):
        out = getattr(ChunkedKernels, method)(self, *arguments)
        error = torch.zeros_like(out)
        error[place] = out.detach()[place]
        return out + error

    return type("Wrong", (ChunkedKernels,), {method: wrong})()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("operation", ["kda_gated", "state_space", "causal_conv", "attention", "rms_norm"])
def test_a_fault_in_a_few_tokens_anywhere_in_the_micro_batch_is_caught(operation, packed):
    sizes = HeadSizes(2, 1, 8, 8)
    method = OPERATIONS[operation](KernelSamples(Documents.whole_rows(1, 1, CPU), torch.float32, sizes)).method
    kernels = with_wrong_tokens(method, (1, slice(320, 323)))
    (check,) = check_kernels(kernels, CPU, torch.bfloat16, {operation: sizes}, (packed,), (3, 1500))
    assert (check.ok, check.detail) == (False, "output")


@pytest.mark.parametrize(
    "misread",
    [
        lambda x: x[:1].expand_as(x),
        lambda x: torch.cat([x[:2], x[:2]]),
        lambda x: torch.cat([x[:, :1198], x[:, 198:1198]], 1),
    ],
    ids=["the first row", "two rows back", "the document before"],
)
def test_a_scan_that_reads_other_packed_tokens_is_caught(misread):
    class Misreading(ChunkedKernels):
        def delta_rule(self, q, k, v, *rest):
            return super().delta_rule(q, k, v + (misread(v) - v).detach(), *rest)

    (check,) = check_kernels(Misreading(), CPU, torch.bfloat16, {"gdn": HeadSizes(2, 1, 8, 8)}, (True,), (4, 2198))
    assert check.error > 0.5


def test_a_scan_whose_last_bit_varies_is_caught():
    class Racing(ChunkedKernels):
        calls = 0

        def delta_rule(self, *arguments):
            self.calls += 1
            return super().delta_rule(*arguments) * (1 + self.calls * 2**-22)

    (check,) = check_kernels(Racing(), CPU, torch.float32, ["gdn"], (False,), (1, 40))
    assert (check.ok, check.detail) == (False, "output differs from run to run")


def test_a_decay_that_is_lost_between_chunks_is_caught_although_the_scan_forgets():
    class Undecayed(ChunkedKernels):
        def delta_rule(self, q, k, v, log_decay, *rest):
            late = torch.arange(q.shape[1])[:, None] >= 1024
            return super().delta_rule(q, k, v, torch.where(late & (log_decay > -1.9), 0 * log_decay, log_decay), *rest)

    assert not check_kernels(Undecayed(), CPU, torch.bfloat16, ["gdn"], (False,), (1, 1300))[0].ok


def test_right_scans_pass_on_every_layout_of_rocm_and_under_a_weak_bound(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    samples = KernelSamples(packed_documents(2, 520, CPU), torch.float32, HeadSizes(2, 1, 8, 8))
    for call in (samples.gated_kda(lower_bound=-0.01), samples.state_space()):
        use = Use.of(call.method, *call.arguments)
        assert len(layouts_of(use, CPU)) == 3
        assert check_use(use, ChunkedKernels(), CPU).ok


def test_the_references_attention_is_the_same_in_blocks(monkeypatch):
    call = KernelSamples(packed_documents(2, 150, CPU), torch.float32, HeadSizes()).attention(window=70)
    _, at_once = expectation(call)
    monkeypatch.setattr("primus_hybrid.kernels.reference.SCORES_AT_ONCE", 1)
    torch.testing.assert_close(expectation(call)[1], at_once)


def test_unknown_names_are_refused():
    with pytest.raises(UserError, match=r"'cuda'.*chunked"):
        load_kernels("cuda")
    with pytest.raises(UserError, match=r"'kad'.*kda"):
        check_kernels(load_kernels("chunked"), CPU, torch.float32, ["kad"])


def test_a_gradient_that_strays_to_other_tokens_is_caught():
    class Stray(ChunkedKernels):
        def delta_rule(self, q, k, v, *rest):
            v = v.clone()
            v.register_hook(lambda gradient: gradient.index_put((torch.tensor(0),), gradient[-1]))
            return super().delta_rule(q, k, v, *rest)

    (check,) = check_kernels(Stray(), CPU, torch.float32, ["gdn"], (False,), (3, 64))
    assert (check.ok, check.detail) == (False, "gradient of v")
