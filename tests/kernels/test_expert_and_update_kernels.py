"""The Triton kernels for experts, routing and AdamW: interpreted against plain PyTorch, and compiled for three GPUs."""

import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from compiled_kernels import compile_only
from support import ROOT

from primus_hybrid.compat import triton_offline
from primus_hybrid.kernels import Documents, Kernels
from primus_hybrid.kernels.check import check_call, relative_error, tolerance_for
from primus_hybrid.kernels.samples import HeadSizes, KernelSamples

pytestmark = pytest.mark.slow
CPU, TYPES = torch.device("cpu"), (torch.float32, torch.bfloat16)


def run_this_file(word, **environment):
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT}"} | environment
    result = subprocess.run([sys.executable, __file__, word], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout.splitlines()


def test_they_agree_with_plain_pytorch_in_the_interpreter():
    assert run_this_file("interpret", TRITON_INTERPRET="1") == [case.__name__ for case in CASES]


@pytest.mark.extended
def test_they_compile_within_shared_memory(tmp_path):
    names = "adamw_kernel grouped_product_kernel grouped_weight_gradient_kernel routing_kernel"
    assert run_this_file("compile", TRITON_CACHE_DIR=str(tmp_path)) == [
        f"{it} {names}" for it in triton_offline.TARGETS
    ]


def expert_kernels():
    """The GPU's grouped product alone, which spares importing FLA."""
    from primus_hybrid.kernels.gpu.experts import grouped_linear

    return mock.Mock(Kernels, grouped_linear=lambda *arguments: grouped_linear(*arguments, frozenset()))


def products(dtype, *sizes):
    return KernelSamples(Documents.whole_rows(1, 1, CPU), dtype, HeadSizes()).grouped_linear(*sizes)


def awkward_products():
    from primus_hybrid.kernels.gpu.checks import main_grad_errors

    for dtype in TYPES:
        for sizes in (((0, 129, 1, 0, 128, 0), 131, 70), ((3,), 1, 130)):
            check = check_call("products", products(dtype, *sizes), expert_kernels(), tolerance_for(CPU, dtype))
            assert check.ok, check
        # The sum stays in fp32 all the way.
        assert main_grad_errors(expert_kernels(), (5, 33, 70), dtype, CPU)["main_grad"] < 1e-6


def a_neighbours_nan_stays_there():
    call = products(torch.float32, (5, 3, 0), 8, 8)
    x, weight = call.leaves()
    x.detach()[5:] = torch.nan
    out = call.run(expert_kernels())
    (d_weight,) = torch.autograd.grad(out, weight, out.detach())
    assert out[:5].isfinite().all() and d_weight[0].isfinite().all() and not d_weight[2].any()


def awkward_routes():
    from primus_hybrid.kernels.gpu.checks import merging_errors, sorting_errors

    for dtype, limit in zip(TYPES, (1e-6, 2**-8), strict=True):
        for errors in (
            sorting_errors(70, 7, 3, dtype, CPU),
            sorting_errors(1, 2, 2, dtype, CPU),
            merging_errors(9, dtype, CPU),
        ):
            assert max(errors.values()) < limit, errors


def offsets_past_32_bits():
    """Memory that is never touched costs nothing, so only the last expert and the last copy hold values."""
    from primus_hybrid.kernels.gpu import grouped, routing

    def untouched(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    weight, x, counts = untouched(2**15 + 2, 256, 256), torch.randn(3, 256).bfloat16(), torch.zeros(2**15 + 2).long()
    weight[-1], counts[-1] = torch.eye(256), 3
    assert torch.equal(grouped.GroupedGemm.apply(x, weight, counts, None), x)
    del weight
    copies, token = untouched(2**21 + 2, 1030), torch.randn(1, 1030).bfloat16()
    places = torch.tensor([[len(copies) - 1]], dtype=torch.int32)
    routing.routing_kernel[1, 2](token, copies, None, None, places, 1, 1030, 1, True, 1, 1024)
    assert torch.equal(copies[-1:], token)


def ten_steps_of_adamw():
    from primus_hybrid.kernels.gpu.adamw import OnePassAdamW
    from primus_hybrid.kernels.gpu.checks import adamw_errors

    assert max(adamw_errors(CPU).values()) < 1e-6
    start = torch.randn(4100)
    ours, theirs, moments, rounded = start.clone(), start.clone(), torch.zeros(2, 4100), start.bfloat16()
    kernel, plain = OnePassAdamW([ours], (0.9, 0.999), 1e-8), torch.optim.AdamW([theirs], weight_decay=0.1, fused=True)
    for step in range(1, 11):
        summed = torch.randn(4100) * torch.logspace(-9, 3, 4100)
        kernel.step([(ours, summed, *moments, rounded)], [step], [0.1], 0.01 * step, torch.tensor(1 / 300), 0.5)
        theirs.grad, plain.param_groups[0]["lr"] = summed / 600, 0.01 * step
        plain.step()
    assert relative_error(ours - start, theirs - start) < 2e-6
    assert torch.equal(rounded, ours.bfloat16())
    with pytest.raises(ValueError, match="adjacent values in torch"):
        kernel.step([(ours, summed.bfloat16(), *moments, None)], [1], [0.0], 0.1, None, 1)


CASES = [awkward_products, a_neighbours_nan_stays_there, awkward_routes, offsets_past_32_bits, ten_steps_of_adamw]


def compile_for(name):
    target = triton_offline.TARGETS[name]
    with mock.patch.dict(sys.modules, fla=mock.Mock()):
        binaries = compile_only(target)
    from primus_hybrid.kernels.gpu import checks

    checks.adamw_errors(CPU)
    checks.sorting_errors(256, 4, 2, torch.bfloat16, CPU)
    for dtype in TYPES:
        checks.main_grad_errors(expert_kernels(), (2, 256, 384), dtype, CPU)
    call = products(torch.bfloat16, (5, 9), 384, 256)
    torch.autograd.grad(call.run(expert_kernels()).sum(), call.leaves())
    assert all(binary.asm["hsaco" if target.backend == "hip" else "cubin"] for binary in binaries)
    assert all(binary.metadata.shared <= target.shared_memory for binary in binaries)
    print(name, *sorted({binary.name for binary in binaries}), flush=True)


if __name__ == "__main__" and sys.argv[1] == "interpret":
    triton_offline.interpret()
    torch.manual_seed(0)
    for case in CASES:
        case()
        print(case.__name__)
elif __name__ == "__main__":
    torch.optim.AdamW([torch.ones(1)])  # Its imports take seconds, and are then shared.
    for name in triton_offline.TARGETS:
        process = multiprocessing.get_context("fork").Process(target=compile_for, args=[name])
        process.start()
        process.join()
        assert process.exitcode == 0
