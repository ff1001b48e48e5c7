"""AITER's attention and TunableOp, over stand-ins for what only a ROCm machine has."""

import importlib.machinery
import sys
import time
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from primus_hybrid import RunError, load_config
from primus_hybrid.compat import aiter_attention
from primus_hybrid.kernels import Documents, gemm_accumulation, load_kernels
from primus_hybrid.kernels.check import check_call, tolerance_for
from primus_hybrid.kernels.main_grad import accumulate_gemm
from primus_hybrid.kernels.samples import Call, HeadSizes, KernelSamples, packed_documents

CPU = torch.device("cpu")


# fmt: off
def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), bias=None, alibi_slopes=None,
    deterministic=True, return_lse=False, return_attn_probs=False,
):
    """This and the next take the arguments of their namesakes in `aiter/ops/mha.py`."""
    assert return_lse or not q.requires_grad
    assert q.dim() == 4 and q.dtype == torch.bfloat16 and not dropout_p
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True)
    out = out.transpose(1, 2).bfloat16()
    return (out, None) if return_lse else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0, softmax_scale=None,
    logits_soft_cap=0.0, causal=False, window_size=(-1, -1), bias=None, alibi_slopes=None, deterministic=False,
    return_lse=False, return_attn_probs=False, block_table=None, out=None,
):
    assert return_lse or not q.requires_grad
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    documents = ([x[None, first:stop] for x in (q, k, v)] for first, stop in pairwise(cu_seqlens_q.tolist()))
    out = torch.cat([flash_attn_func(*it, dropout_p, softmax_scale, causal, return_lse=True)[0][0] for it in documents])
    return (out, None) if return_lse else out
# fmt: on


@pytest.fixture
def aiter(monkeypatch):
    module = ModuleType("aiter")
    module.__spec__ = importlib.machinery.ModuleSpec("aiter", None)
    monkeypatch.setitem(sys.modules, "aiter", module)
    monkeypatch.setattr(aiter_attention, "has_aiter", lambda device: True)
    return module


def attention(documents, dtype=torch.bfloat16):
    return KernelSamples(documents, dtype, HeadSizes(4, 2, 44, 32)).attention()


@pytest.mark.parametrize(
    ("function", "documents"), [(flash_attn_func, Documents.whole_rows), (flash_attn_varlen_func, packed_documents)]
)
def test_aiters_attention_is_called_rightly(aiter, function, documents):
    calls = []
    setattr(aiter, function.__name__, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    call = attention(documents(2, 70, CPU))
    check = check_call("attention", call, load_kernels("chunked"), tolerance_for(CPU, torch.bfloat16))
    assert check.ok, check
    assert [[x.shape[-2:] for x in args[:3]] for args in calls] == [[(4, 48), (2, 48), (2, 48)]]


@pytest.mark.parametrize("fault", [ImportError("no libamdhip64"), SystemExit("the build failed")])
def test_a_failing_aiter_names_its_switch_and_is_not_needed_without_it(aiter, fault):
    def fail(*args, **kwargs):
        raise fault

    aiter.flash_attn_func, documents = fail, Documents.whole_rows(1, 9, CPU)
    with pytest.raises(RunError, match=rf"(?s){fault}.*'unfused=\[aiter\]'"):
        attention(documents).run(load_kernels("chunked"))
    assert check_call("off", attention(documents), load_kernels("chunked", unfused=["aiter"]), 3e-2).ok
    assert check_call("fp32", attention(documents, torch.float32), load_kernels("chunked"), 1e-4).ok


@pytest.mark.parametrize(
    ("hip", "arch", "installed", "expected"),
    [
        ("7.0", "gfx942:xnack-", True, True),
        ("7.0", "gfx1151", True, False),
        ("7.0", "gfx950", False, False),
        (None, "gfx942", True, False),
    ],
)
def test_aiter_is_taken_on_instinct_gpus_only(monkeypatch, tmp_path, hip, arch, installed, expected):
    (tmp_path / ("aiter.py" if installed else "other.py")).write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=arch))
    assert aiter_attention.has_aiter.__wrapped__(torch.device("cuda")) == expected


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    """torch's own Python, over a record in place of its compiled state."""
    from primus_hybrid.compat.quiet import import_megatron

    import_megatron(cpu=True)
    from primus_hybrid.training.callbacks import gemm_tuning

    state = SimpleNamespace(on=False, tuning=True, file="", compares=False, read=[], versions=[("ROCM", "7.0")])
    for name, function in {
        "enable": lambda value: setattr(state, "on", value),
        "is_enabled": lambda: state.on,
        "tuning_enable": lambda value: setattr(state, "tuning", value),
        "tuning_is_enabled": lambda: state.tuning,
        "set_filename": lambda name, ordinal: setattr(state, "file", name),
        "get_filename": lambda: state.file,
        "read_file": state.read.append,
        "get_validators": lambda: state.versions,
        "set_numerical_check_tolerances": lambda value, atol, rtol: setattr(state, "compares", value),
    }.items():
        monkeypatch.setattr(torch._C, f"_cuda_tunableop_{name}", function, raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "AMD Instinct MI300X")
    monkeypatch.setattr(gemm_tuning, "runs_on_gpu", lambda config: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("PRIMUS_AUTOTUNE", raising=False)
    monkeypatch.setattr(gemm_accumulation.CHOICES, "one_call", {})
    state.run = lambda *words: gemm_tuning.tuned_gemms(load_config("quickstart", ["kernel_backend=fla", *words]))
    return state


def test_tuning_ends_with_the_first_step_and_torch_is_left_as_it_was(rocm):
    with rocm.run("model=ling_tiny") as (tuning,):
        assert (rocm.on, rocm.compares, rocm.tuning) == (True, True, False)
        for expected in (True, False):
            tuning.begin()
            assert rocm.tuning == expected
            tuning.end()
    assert (rocm.on, rocm.compares, rocm.tuning, rocm.file) == (False, False, True, "")


def test_tuning_ends_before_the_step_is_taken_for_a_hang(rocm):
    with rocm.run("distributed_timeout_minutes=0.0001") as (tuning,):
        tuning.begin()
        deadline = time.monotonic() + 60
        while rocm.tuning and time.monotonic() < deadline:
            time.sleep(0.001)
        assert not rocm.tuning


@pytest.mark.parametrize("words", [["model=ling_tiny", "unfused=[experts]"], ["kernel_backend=chunked"]])
def test_shapes_that_vary_are_never_tuned(rocm, words):
    with rocm.run(*words) as (tuning,):
        tuning.begin()
        assert (rocm.on, rocm.tuning) == (True, False)


def test_a_restart_reads_the_file_of_its_rank_and_versions(rocm, monkeypatch, tmp_path):
    def file():
        with rocm.run():
            return Path(rocm.file)

    (first := file()).touch()
    assert first.is_relative_to(tmp_path) and "MI300X" in str(first)
    assert (file(), rocm.read) == (first, [str(first)])
    monkeypatch.setenv("RANK", "9")
    other_rank, rocm.versions = file(), [("ROCM", "7.1")]
    assert len({first, other_rank, file()}) == 3


@pytest.mark.parametrize(
    ("name", "value", "untouched"), [("ENABLED", "0", "on"), ("TUNING", "1", "tuning"), ("FILENAME", "own.csv", "file")]
)
def test_the_users_variables_win(rocm, monkeypatch, name, value, untouched):
    monkeypatch.setenv(f"PYTORCH_TUNABLEOP_{name}", value)
    before = getattr(rocm, untouched)
    with rocm.run() as callbacks:
        for tuning in callbacks:
            tuning.begin()
            tuning.end()
        assert getattr(rocm, untouched) == before


def test_a_cache_that_cannot_be_written_is_named(rocm, tmp_path, capsys):
    (tmp_path / "primus-hybrid").touch()
    with rocm.run():
        assert "XDG_CACHE_HOME" in capsys.readouterr().err


def test_other_gpus_are_left_alone(rocm, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    with rocm.run() as callbacks:
        assert (callbacks, rocm.on) == ([], False)


@pytest.fixture
def weight_gradient(rocm, monkeypatch):
    """Adds one product to a `main_grad`, as on a GPU whose one-call form has this `speed` and `factor`."""
    gpu = SimpleNamespace(clock=0.0, calls=[], speed=1.0, factor=1.0)

    def form(name):
        def add(total, left, right):
            gpu.calls.append(name)
            gpu.clock += 1 / gpu.speed if name == "one" else 1
            total += (left.float() @ right.float()) * (gpu.factor if name == "one" else 1)

        return add

    def run():
        left, right = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
        total, gpu.calls = torch.ones(8, 8), []
        with monkeypatch.context() as inside:
            inside.setattr(torch.Tensor, "is_cuda", True)
            accumulate_gemm(total, left, right)
        torch.testing.assert_close(total, 1 + left.float() @ right.float())
        return gpu.calls

    monkeypatch.setattr(gemm_accumulation, "in_one_call", form("one"))
    monkeypatch.setattr(gemm_accumulation, "in_two_calls", form("two"))
    monkeypatch.setattr(gemm_accumulation, "has_one_call", lambda *_: True)
    monkeypatch.setattr(gemm_accumulation, "time", SimpleNamespace(perf_counter=lambda: gpu.clock))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    gpu.run = run
    return gpu


@pytest.mark.parametrize(("speed", "factor", "winner"), [(1.1, 1, "one"), (0.9, 1, "two"), (1.1, 1.05, "two")])
def test_the_quicker_right_form_of_a_weight_gradient_wins_and_is_remembered(
    rocm, weight_gradient, speed, factor, winner
):
    weight_gradient.speed, weight_gradient.factor = speed, factor
    with rocm.run() as (tuning,):
        assert weight_gradient.run() == ["two"]
        tuning.begin()
        assert weight_gradient.run()[-1] == winner
        tuning.end()
    gemm_accumulation.CHOICES.one_call.clear()
    with rocm.run() as (tuning,):
        tuning.begin()
        assert weight_gradient.run() == [winner]


def test_nvidia_adds_a_weight_gradient_in_one_call_unless_it_poses_as_amd(weight_gradient, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert weight_gradient.run() == ["one"]
    monkeypatch.setenv("PRIMUS_AMD_KERNELS", "1")
    assert weight_gradient.run() == ["two"]


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_window_with_fewer_queries_than_keys_is_right_wherever_the_kernel_begins_it(monkeypatch, hip):
    def flash(q, k, v, offsets, longest, scale, window):
        """CUDA's kernel counts the window from the last key, and ROCm's from the first."""
        lag = torch.arange(len(q))[:, None] + (0 if hip else len(k) - len(q)) - torch.arange(len(k))
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        visible = (lag >= 0) & (lag < window)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale).transpose(0, 1)

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("primus_hybrid.kernels.attention.packed_flash_attention", flash)
    for module in ("kernels.attention", "compat.flash_attention"):
        monkeypatch.setattr(f"primus_hybrid.{module}.can_run_packed", lambda q: True)
    documents = Documents.whole_rows(1, 40, torch.device("cpu"))
    q, *others = KernelSamples(documents, torch.float32, HeadSizes()).attention(window=7).arguments
    call = Call("attention", (q.detach()[:, 15:].requires_grad_(), *others))
    assert check_call("attention", call, load_kernels("chunked"), 1e-5).ok
