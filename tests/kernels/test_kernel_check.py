"""The check before step 1 passes good kernels and catches each kind of bad one."""

import pytest
import torch

from primus_hybrid.errors import UserError
from primus_hybrid.kernels import Documents, load_kernels
from primus_hybrid.kernels.check import check_kernels, check_use
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.samples import OPERATIONS, HeadSizes, Samples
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


@pytest.mark.parametrize("length", [5, 420])
def test_every_kernel_can_be_checked_at_the_size_of_a_micro_batch(length):
    operations = dict.fromkeys(OPERATIONS, HeadSizes(2, 1, 8, 8))
    checks = check_kernels(load_kernels("chunked"), CPU, torch.float32, operations, (True,), (3, length))
    assert [check.ok for check in checks] == [True] * len(OPERATIONS)


@pytest.mark.parametrize(("window", "length", "earlier"), [(1, 420, 0), (1, 420, 100), (11, 7, 0)])
def test_any_window_passes_when_it_is_applied_and_fails_when_it_is_not(window, length, earlier):
    class Unbounded(ChunkedKernels):
        def attention(self, q, k, v, scale, documents, window=0):
            return super().attention(q, k, v, scale, documents)

    samples = Samples(Documents.whole_rows(1, length, CPU), torch.float32, HeadSizes(2, 1, 8, 8))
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
