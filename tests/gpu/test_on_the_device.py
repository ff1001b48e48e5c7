"""Kernels, layers and resuming in bf16 on this machine's GPU."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from support import losses

from primus_hybrid import UserError, build_model, load_config
from primus_hybrid.kernels import Documents, load_kernels
from primus_hybrid.kernels.check import check_call, check_in_pieces, check_kernels, relative_error, tolerance_for
from primus_hybrid.kernels.fp8 import fp8_format
from primus_hybrid.kernels.samples import OPERATIONS, HeadSizes, KernelSamples, packed_documents

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("micro_batch", [None, (2, 4096)], ids=["short", "long"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_kernel_agrees_with_the_reference(gpu, operation, micro_batch):
    kernels = load_kernels("fla", max_triton_stages=load_config("quickstart").hardware.max_triton_stages)
    checks = check_kernels(kernels, gpu, torch.bfloat16, [operation], micro_batch=micro_batch)
    if raised := [check for check in checks if "Error" in check.detail]:
        raise RuntimeError(raised)
    assert checks and [check for check in checks if not check.ok] == []


@pytest.mark.parametrize("operation", ["kda", "gdn", "state_space"])
def test_a_scan_goes_on_from_its_final_state(gpu, operation):
    kernels = load_kernels("fla", max_triton_stages=load_config("quickstart").hardware.max_triton_stages)
    call = OPERATIONS[operation](KernelSamples(Documents.whole_rows(2, 300, gpu), torch.bfloat16, HeadSizes()))
    check = check_in_pieces(operation, call, kernels, tolerance_for(gpu, torch.bfloat16))
    if "Error" in check.detail:
        raise RuntimeError(check)
    assert check.ok, check


def test_fp8_products_and_casts_agree_with_the_emulation(gpu):
    try:
        kernels = load_kernels("fla", fp8=fp8_format(gpu))
    except UserError as error:
        pytest.skip(f"needs a GPU with FP8: {error}")
    samples = KernelSamples(packed_documents(2, 160, gpu), torch.bfloat16, HeadSizes())
    calls = samples.fp8_linear(kernels.fp8), samples.swiglu(), samples.add_rms_norm(), samples.norm_then_gate("silu")
    checks = [check_call(call.method, call, kernels, tolerance_for(gpu, torch.bfloat16)) for call in calls]
    if raised := [check for check in checks if "Error" in check.detail]:
        raise RuntimeError(raised)
    assert [check for check in checks if not check.ok] == []


def logits_and_gradients(model, tokens, starts):
    logits = model.logits(tokens, starts).float()
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1).flatten()).backward()
    return {"logits": logits.detach().cpu(), **model.whole_tensors(lambda param: param.grad)}


@pytest.mark.parametrize("packed", [False, True], ids=["whole", "packed"])
@pytest.mark.parametrize("layer", "KGM+*-E")
def test_a_layer_gives_the_gradients_of_fp32_on_the_reference(gpu, layer, packed):
    # Every token meets every expert, so that rounding cannot change a token's route.
    words = ["model=kimi_linear_tiny", f"hybrid_layer_pattern={layer}", "num_experts=4", "moe_router_topk=4"]
    words += ["rope_type=rope"]
    ours = build_model(load_config("quickstart", [*words, "precision=bf16"]))
    exact = load_config("quickstart", [*words, "precision=fp32"])
    reference = type(ours)(
        exact, dataclasses.replace(ours.runtime, kernels=load_kernels("reference"), transformer_engine=None)
    )
    reference.fill(reference.initial_values)
    tokens = torch.randint(257, (2, 150), generator=torch.Generator().manual_seed(0)).to(gpu)
    starts = packed_documents(2, 150, torch.device("cpu")).starts if packed else None
    actual, expected = (logits_and_gradients(model, tokens, starts) for model in (ours, reference))
    errors = {name: relative_error(actual[name], right) for name, right in expected.items()}
    # The chunked kernels in bf16 are up to 0.03 off on a CPU.
    assert {name: error for name, error in errors.items() if error > 0.05} == {}


def train(run_dir, *words):
    words = ["model=ling_tiny", "hybrid_layer_pattern=KGM+E", "precision=bf16", "lr_warmup_iters=2", *words]
    command = [sys.executable, "-m", "primus_hybrid", "train", "--config", "quickstart", "--nproc", "1"]
    subprocess.run([*command, *words, "train_iters=12", "tensorboard=false", f"run_dir={run_dir}"], check=True)
    return losses(run_dir)


@pytest.mark.parametrize("optimizer", ["optimizer=adam", "optimizer=muon"])
def test_a_resumed_run_goes_on_as_an_unbroken_one(tmp_path, optimizer):
    unbroken = train(tmp_path / "unbroken", optimizer)
    first_half = train(tmp_path / "resumed", optimizer, "exit_interval=6")
    resumed = train(tmp_path / "resumed", optimizer)
    assert len(first_half) == 6 and unbroken[-1] < unbroken[0] - 1
    # A GPU's atomic sums come in any order, so two runs are close but not equal.
    assert resumed == pytest.approx(unbroken, abs=0.02)
