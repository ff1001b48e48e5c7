"""The GPU back end without a GPU: interpreted, compiled ahead of time, and traced on tensors that hold no data."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compiled_kernels import compile_only
from support import ROOT, records, train, training
from torch.utils._python_dispatch import TorchDispatchMode

from primus_hybrid import build_model
from primus_hybrid.compat import triton_offline
from primus_hybrid.compat.grouped_mm import grouped_mm
from primus_hybrid.config import load_config
from primus_hybrid.errors import UserError
from primus_hybrid.kernels import Documents, load_kernels
from primus_hybrid.kernels.check import check_call, relative_error
from primus_hybrid.kernels.samples import OPERATIONS, HeadSizes, KernelSamples, packed_documents

CPU, META = torch.device("cpu"), torch.device("meta")
pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


def run_python(*arguments, **environment):
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT}"} | environment
    result = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


def run_conformance(marks, **environment):
    tests = Path(__file__).with_name("test_kernel_conformance.py")
    options = ["-q", "-n0", "--noconftest", "-p", "no:cacheprovider", "-m", marks]
    out = run_python("-m", "pytest", str(tests), *options, TRITON_INTERPRET="1", **environment)
    assert " passed" in out and " skipped" not in out


@pytest.mark.slow
def test_every_kernel_conforms_in_the_interpreter():
    run_conformance("not chunked_only and not each_vendor")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.extended
def test_each_vendors_bf16_path_conforms_in_the_interpreter(target):
    run_conformance("each_vendor", TEST_TRITON_TARGET=target)


@pytest.mark.slow
@pytest.mark.extended
def test_the_hopper_workaround_conforms_in_the_interpreter():
    run_conformance("hopper_workaround", TEST_TRITON_TARGET="sm90", TEST_BROADCAST_DECAY="1")


@pytest.mark.slow
@pytest.mark.parametrize("target", triton_offline.TARGETS)
@pytest.mark.extended
def test_every_kernel_compiles_and_never_reads_the_device(target, tmp_path):
    compiled = run_python(__file__, target, TRITON_CACHE_DIR=str(tmp_path)).split()
    ours = ("swiglu", "log_decay", "log_sum", "conv_split", "norm_kernel", "rope", "cast_rows", "transpose", "add_rows")
    ours += ("running_decay", "spread_groups", "skip_gate_norm", "safe_gate")
    for part in ("kda", "gated_delta", "chunk_bwd_kernel_dqkwg", "conv1d_bwd", *ours):
        assert any(part in name for name in compiled), (part, compiled)


@pytest.mark.slow
def test_whole_models_get_the_same_gradients_and_decode_alike_in_the_interpreter():
    assert run_python(__file__, "models", TRITON_INTERPRET="1").split() == ["ling_tiny", "gdn_tiny", "mamba_tiny"]


@pytest.mark.slow
def test_training_on_the_interpreted_kernels_logs_the_chunked_kernels_losses(tmp_path):
    words = ["hybrid_layer_pattern=+KGM-", "seq_length=24", "train_iters=3"]
    words += ["global_batch_size=1", "micro_batch_size=1"]
    train(tmp_path / "chunked", *words).ok
    train(tmp_path / "refused", *words, "kernel_backend=fla").refused("TRITON_INTERPRET=1")
    command = training(tmp_path / "fla", *words, "kernel_backend=fla")
    assert "fla kernels" in run_python("-m", "primus_hybrid", *command, TRITON_INTERPRET="1")
    for name in ("loss", "grad_norm"):
        ours, theirs = ([record[name] for record in records(tmp_path / run)] for run in ("chunked", "fla"))
        assert len(theirs) == 3 and theirs == pytest.approx(ours, abs=1e-4)


def compare_models():
    """The layers hand the kernels strided views and broadcast gradients that no sample has."""
    triton_offline.interpret()
    sys.path.append(str(ROOT / "tests/evaluation"))
    from test_decoder import Prompt, decoded

    tokens = torch.randint(257, (2, 12), generator=torch.Generator().manual_seed(0))
    starts = packed_documents(2, 12, CPU, (5, 19)).starts
    for preset, pattern in {"ling_tiny": "K-+E", "gdn_tiny": "G-", "mamba_tiny": "M"}.items():
        overrides = [f"model={preset}", f"hybrid_layer_pattern={pattern}", "hardware=cpu"]
        config = load_config("quickstart", [*overrides, "moe_swiglu_limits=[0.01]", "moe_shared_swiglu_limits=[]"])
        ours = build_model(config)
        theirs = type(ours)(config, dataclasses.replace(ours.runtime, kernels=load_kernels("fla")))
        theirs.fill(theirs.initial_values)
        gradients = []
        for model in (theirs, ours):
            model.logits(tokens, starts).log_softmax(-1)[..., 0].sum().backward()
            gradients.append([weight.grad for weight in model.parameters()])
        assert max(relative_error(*pair) for pair in zip(*gradients, strict=True)) < 1e-4
        (_, found), (_, expected) = (decoded(model, [Prompt([5, 6, 7], 3), Prompt([8], 1)]) for model in (theirs, ours))
        assert max(relative_error(torch.tensor(found[key]), torch.tensor(it)) for key, it in expected.items()) < 1e-4
        print(preset)


def compile_everything(name):
    """Meta tensors have no values, so a kernel wrapper that read one back, as `.item()` does, would raise."""
    target = triton_offline.TARGETS[name]
    binaries = compile_only(target)
    kernels = load_kernels("fla", max_triton_stages=2 if target.backend == "hip" else None)
    samples = KernelSamples(packed_documents(2, 256, META), torch.bfloat16, HeadSizes(4, 2, 64, 64))
    narrow = torch.float8_e4m3fnuz if name == "gfx942" else torch.float8_e4m3fn
    casting = [samples.fp8_linear(narrow), samples.swiglu(), samples.add_rms_norm(), samples.norm_then_gate("silu")]
    for kernels.fp8, calls in ((None, [operation(samples) for operation in OPERATIONS.values()]), (narrow, casting)):
        for call in (it for it in calls if it.method != "attention"):  # That is no Triton kernel.
            out = call.run(kernels)
            torch.autograd.grad(out, call.leaves(), torch.empty_like(out))
    rows = KernelSamples(Documents.whole_rows(2, 256, META), torch.bfloat16, HeadSizes(4, 2, 64, 64))
    for scan in ("kda", "gdn", "state_space"):
        OPERATIONS[scan](rows).run_in_pieces(kernels, [255, 1])
    from primus_hybrid.kernels.gpu.embedding import add_rows

    add_rows(torch.empty(9, 64, device=META), torch.empty(5, device=META).long(), out.new_empty(5, 64))
    assert all(binary.asm["hsaco" if target.backend == "hip" else "cubin"] for binary in binaries)
    assert all(binary.metadata.shared <= target.shared_memory for binary in binaries)
    assert_states_have_64_bit_offsets(binaries)
    if target.backend == "hip":
        assert_only_gfx942_is_guarded(name, binaries)
    del os.environ["PRIMUS_AUTOTUNE"]  # With autotuning, a kernel's candidates are compiled side by side.
    before = len(binaries)
    KernelSamples(Documents.whole_rows(2, 256, META), torch.bfloat16, HeadSizes()).rms_norm().run(kernels)
    assert len(binaries) > before + 1 or len(os.sched_getaffinity(0)) == 1
    print(*sorted({binary.name for binary in binaries}))


def largest_32_bit_factor(ttir):
    """The largest constant by which a kernel multiplies a program's number or a loaded index, in 32 bits."""
    constants, factors = {}, {}
    for result, operation, rest in re.findall(r"(%\w+) = ([\w.]+)(.*)", ttir):
        operands = re.findall(r"%\w+", rest)
        if operation == "arith.constant" and (value := re.match(r" (?:dense<)?(\d+)>? : \S*i32", rest)):
            constants[result] = int(value[1])
        elif operation == "tt.get_program_id" or (operation == "tt.load" and re.search("ptr<i(32|64)>", rest)):
            factors[result] = 1
        elif operation != "tt.addptr" and (factor := max((factors.get(it, 0) for it in operands), default=0)):
            times = max(constants.get(it, 1) for it in operands) if operation == "arith.muli" else 1
            factors[result] = factor * times
    return max(factors.values())


def assert_states_have_64_bit_offsets(binaries):
    """So many documents may give a scan 2^31 elements of states. Here one head's state has 64 x 64."""
    factors = {binary.name: largest_32_bit_factor(binary.asm["ttir"]) for binary in binaries}
    assert factors["running_decay_kernel"] == 1024  # Its columns, by which this test sees that it finds a factor.
    assert {name: factor for name, factor in factors.items() if name.startswith("chunk") and factor >= 64 * 64} == {}


def assert_only_gfx942_is_guarded(name, binaries):
    from primus_hybrid.compat.store_hazard import has_store_hazard

    assemblies = [binary.asm["amdgcn"] for binary in binaries]
    assert any("buffer_store_dwordx4" in text for text in assemblies)
    assert any(map(has_store_hazard, assemblies)) == (name != "gfx942")


def test_chunk_tables_are_sent_without_waiting():
    from fla.ops.utils import prepare_chunk_indices

    from primus_hybrid.compat.fla_quirks import boundaries

    class Transfers(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and kwargs.get("device") == META:
                waits.append(not kwargs.get("non_blocking"))
            return function(*args, **(kwargs or {}))

    waits = []
    host, device = torch.tensor([0, 3, 100]), torch.empty(3, dtype=torch.int32, device=META)
    with Transfers():
        prepare_chunk_indices(device, 64, cu_seqlens_cpu=host)
        table = prepare_chunk_indices(chunk_size=64, **boundaries(device, host))
    assert waits == [True, False], "If FLA itself no longer waits, the workaround can go."
    assert (type(table), table.shape, table.dtype) == (torch.Tensor, (3, 2), torch.int32)


@pytest.mark.parametrize(
    ("hopper", "fixed", "expected"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_the_hopper_workaround_is_chosen_where_fla_refuses(monkeypatch, hopper, fixed, expected):
    monkeypatch.setattr("fla.utils.IS_NVIDIA_HOPPER", hopper)
    monkeypatch.setattr("fla.utils.TRITON_ABOVE_3_7_1", fixed)
    assert load_kernels("fla").broadcast_decay == expected


def test_a_micro_batch_past_32_bit_offsets_is_refused():
    x, weight = torch.empty(64, 8192, 32, 128, device=META), torch.empty(4096, 4, device=META)
    documents, kernels = Documents.whole_rows(64, 8192, META), load_kernels("fla")
    with pytest.raises(UserError, match="Lower micro_batch_size"):
        kernels.delta_rule(x, x, x, x, x[..., 0], documents)
    with pytest.raises(UserError, match="Lower micro_batch_size"):
        kernels.kda(x, x, x, x, x[0, 0, :, 0], x[0, 0].flatten(), None, x[..., 0], documents)
    with pytest.raises(UserError, match="a convolution 2,147,483,648 elements"):  # A narrow slice of a wide matrix.
        kernels.causal_conv(x.flatten(2)[..., :8], weight[:8], None, documents)


def test_the_grouped_product_of_a_gpu_is_called_rightly(monkeypatch):
    """torch has a slow version of that operator for CPUs."""
    monkeypatch.setattr("primus_hybrid.kernels.gpu.experts.has_grouped_mm", lambda *_: True)
    call = KernelSamples(Documents.whole_rows(1, 1, CPU), torch.float32, HeadSizes()).grouped_linear()
    assert check_call("grouped", call, load_kernels("fla"), 1e-5).ok
    (d_x,) = torch.autograd.grad(call.run(load_kernels("fla")).sum(), call.leaves()[0])
    assert relative_error(d_x[0], call.leaves()[1][0].sum(0).detach()) < 1e-5


def test_an_idle_expert_gets_no_gradient_even_if_the_kernel_leaves_it_unwritten(monkeypatch):
    product = torch._grouped_mm

    def as_on_blackwell(x, matrices, offs):
        matrices = matrices.view_as(matrices)
        matrices.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([1]), torch.nan))
        return product(x, matrices, offs=offs)

    monkeypatch.setattr(torch, "_grouped_mm", as_on_blackwell)
    weight = torch.ones(3, 8, 8, requires_grad=True)
    grouped_mm(torch.ones(6, 8), weight, torch.tensor([2, 0, 4])).sum().backward()
    assert weight.grad.mean((1, 2)).tolist() == [2, 0, 4]


def test_packed_flash_attention_is_causal_and_differentiable(monkeypatch):
    class Arguments(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names = (argument.name for argument in function._schema.arguments)
            seen[function.__name__] = dict(zip(names, args, strict=False)) | (kwargs or {})
            return function(*args, **(kwargs or {}))

    seen = {}
    monkeypatch.setattr("primus_hybrid.kernels.attention.can_run_packed", lambda _: True)
    call = KernelSamples(packed_documents(2, 100, META), torch.bfloat16, HeadSizes(4, 2, 44, 32)).attention()
    with Arguments():
        out = call.run(load_kernels("chunked"))
        torch.autograd.grad(out.sum(), call.leaves())
    assert out.shape == (2, 100, 4, 32)
    for name in ("_flash_attention_forward.default", "_flash_attention_backward.default"):
        passed = seen[name]
        assert passed["query"].shape == passed["value"].shape == (200, 4, 48)
        assert [passed[key] for key in ("max_q", "dropout_p", "is_causal", "scale")] == [65, 0, True, call.arguments[3]]


if __name__ == "__main__":
    compare_models() if sys.argv[1] == "models" else compile_everything(sys.argv[1])
