"""The benchmarks end to end, on tiny models."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from primus_hybrid.bench import peers, replay, runner, suite
from primus_hybrid.bench.process import Children, Failure
from primus_hybrid.bench.shapes import RIVALS, read_shapes
from primus_hybrid.cli import main
from primus_hybrid.config import load_config
from primus_hybrid.errors import UserError
from primus_hybrid.kernels import Documents, load_kernels
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.recording import RecordingKernels
from primus_hybrid.kernels.samples import OPERATIONS, HeadSizes, KernelSamples, packed_documents
from primus_hybrid.shapes import ModelShape

CPU = torch.device("cpu")
GPU_CHECK = Path(__file__).parents[2] / "tools/gpu_check"
pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


@pytest.fixture(autouse=True)
def leave_this_process_untuned(monkeypatch):
    monkeypatch.setattr("primus_hybrid.bench.device.tune_process", lambda: None)


def config_of(model):
    return load_config("quickstart", [f"model={model}", "mock_data=true", "hardware=cpu", "seq_length=16"])


def record(path, documents, sizes, operations):
    inner = load_kernels("chunked")
    kernels = RecordingKernels(inner)
    for operation in operations:
        call = OPERATIONS[operation](KernelSamples(documents, torch.float32, sizes))
        assert torch.equal(call.run(kernels), call.run(inner))
    kernels.save(path)
    return path


@pytest.mark.slow
@pytest.mark.extended
def test_the_tiny_gpu_check(tmp_path):
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    refused = subprocess.run([sys.executable, GPU_CHECK], env=no_gpu, capture_output=True, text=True)
    assert (refused.returncode, "--tiny" in refused.stderr) == (2, True)

    run = subprocess.run(
        [sys.executable, GPU_CHECK, "--tiny"], env=no_gpu, cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert {check["name"] for check in report["kernels"]} >= {*OPERATIONS, "kda, packed"}
    assert [family["status"] for family in report["families"]] == ["ok"]
    (case,) = report["cases"]
    assert (
        min(case["tokens_per_s"], case["peak_memory_bytes"], case["predicted_memory_bytes"], case["matmul_share"]) > 0
    )
    assert case["peer"]["name"].startswith("transformers") and case["peer"]["speedup"] > 0
    assert [(main_job["status"], main_job["packed"]) for main_job in report["untuned"]] == [("ok", True)]
    assert "aten::mm" in [kernel["name"] for kernel in case["profile"]]
    assert "megatron-core" in report["machine"]["versions"]
    assert f"{case['tokens_per_s']:,.0f}" in run.stdout
    assert "step 3/7" in (tmp_path / report["stages"]["gdn_1B"]["log"]).read_text()


def test_the_gpu_check_keeps_going_when_everything_fails(tmp_path):
    command = [sys.executable, GPU_CHECK, "all", "--tiny", "--minutes=0"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert [{entry["status"] for entry in report[stage]} for stage in ("kernels", "families", "cases")] == [
        {"failed"}
    ] * 3


@pytest.mark.slow
def test_a_failing_case_has_no_speed_and_stops_no_other(tmp_path, capsys):
    common = {"experiment": "quickstart", "model": "gdn_tiny", "hardware": "cpu", "seq_length": 32, "steps": 6}
    cases = [{"lr": 1000}, {"nodes": 2}, {"devices": 2, "tensor_model_parallel_size": 2, "micro_batch_size": 2}]
    (tmp_path / "m.yaml").write_text(yaml.safe_dump({"common": common, "cases": cases}))
    assert main(["bench", str(tmp_path / "m.yaml"), "--out", str(tmp_path / "out.json"), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [case["status"] for case in report["cases"]] == ["failed", "skipped", "ok"]
    assert ["tokens_per_s" in case for case in report["cases"]] == [False, False, True]
    assert report == json.loads((tmp_path / "out.json").read_text())


@pytest.mark.slow
def test_a_training_run_is_recorded_and_replayed(tmp_path, capsys):
    shapes = tmp_path / "shapes.yaml"
    train = ["train", "--config", "quickstart", "model=kimi_linear_tiny", "mock_data=true", "train_iters=2"]
    train += ["hardware=cpu", "seq_length=32", f"run_dir={tmp_path / 'run'}", f"record_kernel_shapes={shapes}"]
    subprocess.run([sys.executable, "-m", "primus_hybrid", *train], check=True)
    options = ["--kernels", "chunked:chunk=16", "--rounds=2", "--out", str(tmp_path / "out.json"), "--json"]
    assert main(["bench", "--replay", str(shapes), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {shape["kernel"] for shape in report["shapes"]} == {"kda", "grouped_linear"}
    (entry,) = report["back_ends"]
    least, most = entry["total_seconds_range"]
    assert most >= entry["total_seconds"] >= least > 0 and entry["total_seconds"] > max(entry["seconds"])


def test_a_replay_weighs_each_shape_by_its_calls_and_shows_its_spread(tmp_path, monkeypatch):
    documents = Documents.whole_rows(1, 20, CPU)
    path = record(tmp_path / "shapes.yaml", documents, HeadSizes(1, 1, 8, 8), ["gdn", "gdn", "gdn", "kda"])
    times = {"a": [[2, 5], [1, 9], [4, 4]], "b": [[3, 5]] * 3, "c": [[9, 9]] * 3, "d": [[1, 1], None]}
    order, said = [], []

    def call(children, task, back_end, **_):
        order.append(back_end)
        if (seconds := times[back_end].pop(0)) is None:
            raise Failure("it crashed")
        return seconds

    monkeypatch.setattr(suite, "begin_report", lambda *_: {})
    monkeypatch.setattr(Children, "call", call)
    a, *_, d = suite.run_replay(path, list(times), tmp_path / "out.json", said.append)["back_ends"]
    assert "".join(order) == "abcdabcdabc"
    assert (a["total_seconds"], a["total_seconds_range"], a["seconds_range"]) == (11, [7, 21], [[1, 4], [4, 9]])
    assert d == {"name": "d", "status": "failed", "reason": "it crashed"}
    assert "2000.00 (1000.00-4000.00)" in said[-1]
    assert ("b and a overlap" in said[-1], "c and a overlap" in said[-1]) == (True, False)


def test_a_peer_gets_our_settings_and_is_compared_by_speed(monkeypatch):
    seen, step = [], peers.PeerTrainer.step
    tuning = SimpleNamespace(begin=lambda: seen.append("tune"), end=lambda: seen.append("stop"))
    monkeypatch.setattr("primus_hybrid.bench.device.tune_process", lambda: seen.append("allocator"))
    monkeypatch.setattr(peers, "_tuned_gemms", lambda *_: contextlib.nullcontext([tuning]))
    monkeypatch.setattr(peers.PeerTrainer, "step", lambda *arguments: seen.append("step") or step(*arguments))
    peer = peers.measure(config_of("llama_tiny"), rows=1, accumulation=1, steps=2, warmup_steps=1, search=False)
    assert seen[:5] == ["allocator", "tune", "step", "stop", "step"]
    assert runner.compared({"tokens_per_s": 300}, peer | {"tokens_per_s": 200})["speedup"] == 1.5


def test_recorded_shapes_replay_as_they_were_seen(tmp_path):
    documents, sizes = packed_documents(2, 20, CPU, (7, 33)), HeadSizes(4, 2, 8, 16)
    path = record(tmp_path / "shapes.yaml", documents, sizes, [*OPERATIONS, "gdn"])
    shapes = read_shapes(path)
    calls = [(shape["kernel"], shape["calls"]) for shape in shapes]
    assert calls == [("kda", 3), ("gdn", 2), ("state_space", 1), ("grouped_linear", 1)]
    assert shapes[0]["split"] == [7, 13, 20]
    again = RecordingKernels(load_kernels("chunked"))
    for shape in shapes:
        replay._call(shape, CPU).run(again)
    for shape, seen in zip(shapes, again.calls, strict=True):
        assert shape == dataclasses.asdict(seen) | {"calls": shape["calls"], "split": again.splits[seen]}


def test_a_wrong_back_end_gets_no_time(tmp_path, monkeypatch):
    path = record(tmp_path / "shapes.yaml", Documents.whole_rows(1, 20, CPU), HeadSizes(1, 1, 8, 8), ["gdn"])
    right = ChunkedKernels.delta_rule
    monkeypatch.setattr(ChunkedKernels, "delta_rule", lambda *arguments: right(*arguments) * 1.01)
    with pytest.raises(UserError, match="gdn differs from the reference"):
        replay.measure(config_of("gdn_tiny"), str(path), "chunked")


@pytest.mark.parametrize("back_end", [*RIVALS, "chunked:chunk=8"])
def test_each_rival_computes_the_same_function(tmp_path, monkeypatch, back_end):
    monkeypatch.setattr(replay, "median_seconds", lambda *_: 0.25)
    path = record(tmp_path / "shapes.yaml", Documents.whole_rows(1, 64, CPU), HeadSizes(2, 2, 8, 8), ["kda"])
    assert replay.measure(config_of("kda_tiny"), str(path), back_end) == [0.25]


def test_a_damaged_file_of_shapes_is_refused(tmp_path):
    path = record(tmp_path / "shapes.yaml", Documents.whole_rows(1, 20, CPU), HeadSizes(1, 1, 8, 8), ["gdn"])
    path.write_text(path.read_text().replace("[20]", "[19]"))
    with pytest.raises(UserError, match="shape 1: split must add up"):
        read_shapes(path)


@pytest.mark.parametrize(
    ("build", "model"),
    [
        *((peers.transformers_model, name) for name in ("hylo_llama_kda_small", "gdn_small", "mamba_small")),
        *((peers.fla_model, name) for name in ("kda_1B", "gdn_1B")),
    ],
)
def test_peers_are_the_size_of_our_models(build, model):
    settings = config_of(model).model
    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in build(settings).parameters())
    assert parameters == pytest.approx(ModelShape.from_model(settings).parameters(), rel=1e-3)


def test_a_bf16_peer_learns_through_its_master_weights_at_a_batch_that_fits(monkeypatch):
    step, tried = peers.PeerTrainer.step, []

    def small_device(trainer, batch):
        tried.append(batch.shape[1])
        if batch.shape[1] > 3:
            raise torch.OutOfMemoryError
        return step(trainer, batch)

    monkeypatch.setattr(peers.PeerTrainer, "step", small_device)
    config = config_of("llama_tiny")
    config.training.precision = "bf16"
    losses = peers.measure(config, rows=4, accumulation=2, steps=5, warmup_steps=1, search=True)["losses"]
    assert list(dict.fromkeys(tried)) == [4, 3, 1]
    assert losses[-1] < losses[0] - 0.3
