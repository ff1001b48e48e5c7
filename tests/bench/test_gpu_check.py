"""The GPU check's stages, its result file and its exit status. `test_bench_runs.py` runs it on the CPU."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
from gpu_checks import command, stages
from gpu_checks.cases import MAIN, WITH_PEERS, Cases
from gpu_checks.report import CheckReport
from simulated_runs import simulate
from support import ROOT, Result

from primus_hybrid.bench import corpus, results
from primus_hybrid.bench.process import Children, Failure

MACHINE = {"device": "a CPU", "profile": "cpu", "threads": 2, "versions": {"torch": "2"}, "matmul_tflops": {}}
PEER = {"name": "theirs", "micro_batch_size": 2, "tokens_per_s": 400.0, "losses": [5.0, 4.0]}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: Result(command.main(["--tiny", *words]), *capsys.readouterr())


def answer_with(monkeypatch, peer):
    def call(children, task, **arguments):
        return MACHINE if task == "machine" else peer(arguments["overrides"])

    monkeypatch.setattr(Children, "call", call)


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("frist", "Did you mean first"),
        ("seq_lenght=32", "seq_length"),
        ("training.train_iters=3", "--steps"),
        ("save_checkpoints=true", "sets save_checkpoints itself"),
        ("families lr=1e-3", "runs none"),
        ("gdn_1B-peer data.reset_at_documents=true", "whole rows"),
        ("--data text.jsonl", "--tokenizer"),
        ("gdn_1B --data text.jsonl --tokenizer bytes", "Only the main job"),
        ("--steps 1", "at least 2"),
        ("--minutes nan", "--minutes"),
        ("compute-sanitizer", "needs an NVIDIA GPU"),
        ("--amd-kernels", "no GPU was found"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(check, tmp_path, words, said):
    check(*words.split()).refused(said)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_is_not_a_result_is_kept(check, tmp_path):
    (tmp_path / "gpu_check.json").write_text('{"mine": 1}')
    check().refused("not the result of an earlier check")
    assert read(tmp_path / "gpu_check.json") == {"mine": 1}


def test_a_failed_peer_fails_the_check_until_it_is_run_again(check, tmp_path, monkeypatch):
    def only_gdn(overrides):
        if "model=kda_tiny" in overrides:
            raise Failure("it crashed")
        seen.append(read(tmp_path / "gpu_check.json"))
        return dict(PEER)

    seen = []
    answer_with(monkeypatch, only_gdn)
    run = check("kda_1B-peer", "gdn_1B-peer")
    assert (run.code, "it crashed" in run.out) == (1, True)
    assert [stage["status"] for stage in seen[0]["stages"].values()] == ["failed", "unfinished"]
    assert not read(tmp_path / "gpu_check.json")["ok"]

    answer_with(monkeypatch, lambda _: dict(PEER))
    check("kda_1B-peer").ok
    report = read(tmp_path / "gpu_check.json")
    assert (report["ok"], [peer["stage"] for peer in report["peers"]]) == (True, ["gdn_1B-peer", "kda_1B-peer"])


@pytest.mark.parametrize("peer", [None, PEER | {"losses": [4.0, 5.0]}], ids=["absent", "not learning"])
def test_a_peer_without_a_fair_speed_fails_the_check(check, monkeypatch, peer):
    answer_with(monkeypatch, lambda _: peer)
    assert check("gdn_1B-peer").code == 1


def test_stages_of_separate_calls_meet_unless_the_machine_differs(tmp_path):
    def record(machine, section, entry):
        report = CheckReport(tmp_path / "out.json", machine, False, print)
        report.begin(section, tmp_path / "log")
        report.add(section, entry | {"status": "ok"})
        report.finish(1, 0)
        return results.load(tmp_path / "out.json")

    record(MACHINE, "peers", PEER | {"case": "ours"})
    both = record(MACHINE, "cases", {"name": "ours", "tokens_per_s": 600.0})
    assert (both["cases"][0]["peer"]["speedup"], both["cases"][0]["peer"]["same_call"]) == (1.5, False)
    other = record(MACHINE | {"device": "another"}, "cases", {"name": "ours", "tokens_per_s": 900.0})
    assert "peer" not in other["cases"][0]
    assert [read(path) for path in tmp_path.glob("out-earlier-*.json")] == [both]


@pytest.fixture
def measurements(monkeypatch):
    """A GPU on which we train 500 tokens/s in bf16 and 600 in FP8. Gives how each run and peer was to be started."""

    def run_case(case, children, *_, **__):
        started.append(children)
        speed = {"fp8": 600.0, None: 500.0}[case.settings.get("precision")]
        figures = dict.fromkeys(("tflops", "mfu", "matmul_share", "peak_memory_bytes", "predicted_memory_bytes"), 1)
        return {"name": case.name, "status": "ok", "tokens_per_s": speed, "losses": [5.0, 4.0], **figures}

    def call(children, task, **_):
        started.extend([children] * (task == "peer"))
        return {"machine": MACHINE, "corpus": {"data": "tokens", "documents_per_row": 1}, "peer": PEER}[task].copy()

    started = []
    monkeypatch.setattr(Children, "call", call)
    monkeypatch.setattr(stages, "run_case", run_case)
    monkeypatch.setattr(command, "visible_gpus", lambda: ["a GPU"])
    return started


def test_one_call_gives_both_ratios_of_a_model_within_one_time_limit(check, tmp_path, measurements):
    check("kda_1B-fp8", "gdn").ok
    peers = {case["stage"]: case.get("peer", {}) for case in read(tmp_path / "gpu_check.json")["cases"]}
    ratios = {stage: (peer.get("speedup"), peer.get("same_call")) for stage, peer in peers.items()}
    assert ratios == {"kda_1B-fp8": (None, None), "gdn_1B": (1.25, True), "gdn_1B-fp8": (1.5, True)}
    other, *deadlines = (children.deadline for children in measurements)
    assert deadlines == [deadlines[0]] * 3 and other < deadlines[0]


def test_the_default_path_is_stopped_within_25_minutes_and_each_call_within_9(check, measurements, monkeypatch):
    monkeypatch.setattr(stages, "_check_kernels", lambda *_: [])
    limits, words = [], ["first"]
    while words is not None:
        said = check(*words).ok.out
        limits.append((measurements[-1].deadline - time.monotonic()) / 60)
        words = said.partition("goes on with: gpu_check ")[2].split()[:1] or None
    assert len(limits) == 3 and max(limits) < 9 and sum(limits) < 25


def test_amds_kernels_reach_the_children_and_their_results_are_kept_apart(check, tmp_path, measurements):
    check("gdn_1B").ok
    check("gdn_1B-fp8", "--amd-kernels").ok
    assert [children.environment.get("PRIMUS_AMD_KERNELS") for children in measurements] == [None, "1"]
    (earlier,) = tmp_path.glob("gpu_check-earlier-*.json")
    kept = [(report["amd_kernels"], list(report["stages"])) for report in map(read, [earlier, "gpu_check.json"])]
    assert kept == [(False, ["gdn_1B"]), (True, ["gdn_1B-fp8"])]


SANITIZER = """#!/bin/sh
echo "========= Invalid __global__ read; caching off: $PYTORCH_NO_CUDA_MEMORY_CACHING"
echo "========= ERROR SUMMARY: 1 error"
case "$*" in *--error-exitcode=1*) exit 1;; esac
"""


def test_what_the_sanitizer_finds_fails_its_stage_and_is_in_the_log(check, tmp_path, monkeypatch):
    (program := tmp_path / "cuda/bin/compute-sanitizer").parent.mkdir(parents=True)
    program.write_text(SANITIZER)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(command, "visible_gpus", lambda: ["a GPU"])
    monkeypatch.setattr(command, "describe_machine", lambda *_: MACHINE)
    assert check("compute-sanitizer", "--out=results/check.json").code == 1
    report = read(tmp_path / "results/check.json")
    assert {entry["reason"].split(" (")[0] for entry in report["sanitizer"]} == {"========= ERROR SUMMARY: 1 error"}
    log = tmp_path / "results" / report["stages"]["compute-sanitizer"]["log"]
    assert "Invalid __global__ read; caching off: 1" in log.read_text()


def test_a_childs_output_is_in_the_folder_while_it_runs_and_in_the_log_afterwards(tmp_path):
    logs, go_on = tmp_path / "logs", tmp_path / "go_on"
    script = f"import os, time\nprint('step', 1)\nwhile not os.path.exists({str(go_on)!r}): time.sleep(0.01)"
    children = Children(logs, log_name="stage.log").within(60)
    (thread := threading.Thread(target=children.run, args=([sys.executable, "-c", script],))).start()
    while not any("step 1" in path.read_text() for path in logs.glob("running-*.log")):
        assert thread.is_alive()
        time.sleep(0.01)
    go_on.touch()
    thread.join()
    assert [path.name for path in logs.iterdir()] == ["stage.log"]
    assert "step 1\n[exit status 0 after" in (logs / "stage.log").read_text()


def test_the_main_job_has_several_documents_in_a_row_at_full_size():
    config = Cases().large(MAIN).config()
    assert (config.training.seq_length, config.training.global_batch_size) == (8192, 32)
    assert corpus.describe(config)["documents_per_row"] > 1.5


def test_the_reason_of_a_failure_is_not_the_warning_that_follows_it(tmp_path):
    output = (
        "step 1\nerror: Out of memory at micro_batch_size=9.\nLower it.\n"
        "[rank0]:[W1226 16:16:57.771699494 ProcessGroupNCCL.cpp:1575] Warning: resources can leak"
    )
    with pytest.raises(Failure, match=r"^error: Out of memory at micro_batch_size=9\. Lower it\. \(output in"):
        Children(tmp_path).run(["sh", "-c", 'echo "$0"; exit 1', output])


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.extended
def test_each_kind_of_stage_runs_on_a_simulated_gpu_and_measures_nothing(tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"Line {n}."}) + "\n" for n in range(400)))
    stages = ["first", "families", "gdn_1B-fp8", "gdn_1B-peer"]
    words = [*stages, "--tiny", "--steps=2", "precision=bf16", "--data=text.jsonl", "--tokenizer=bytes"]
    run = simulate(sys.executable, ROOT / "tools/gpu_check", *words, cwd=tmp_path).ok
    text = (tmp_path / "gpu_check.json").read_text()
    report = json.loads(text)
    assert (report["simulated"], report["ok"]) == (True, False)
    assert [stage["status"] for stage in report["stages"].values()] == ["simulated"] * len(stages)
    for section in ("kernels", "untuned", "families", "cases", "peers"):
        assert {entry["status"] for entry in report[section]} == {"simulated"}
    assert report["stages"]["first on text"]["compiled_binaries"] > 0
    assert report["untuned"][0]["documents_per_row"] > 5
    assert [figure for figure in ("tokens_per_s", "losses", '"error"', '"bf16":') if figure in text] == []
    assert "This was simulated" in run.out
    assert [word for word in ("tokens/s", "TFLOP", " ok") if word in run.out] == []


PEER_PRODUCTS = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from primus_hybrid.bench import device, peers
from primus_hybrid.config import load_config

class Products(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            print(model, args[-1].dtype)
        return function(*args, **(kwargs or {}))

for model in ("kda_tiny", "gdn_tiny"):
    config = load_config("quickstart", [f"model={model}", "mock_data=true", "precision=bf16", "hopper_workaround=true"])
    assert device.open_kernels(config).broadcast_decay
    with Products():
        peers.measure(config, rows=2, accumulation=1, steps=1, warmup_steps=0, search=False)
"""


@pytest.mark.slow
@pytest.mark.simulated
def test_flas_models_multiply_in_bf16_only(tmp_path):
    products = simulate(sys.executable, "-c", PEER_PRODUCTS, cwd=tmp_path).ok.out
    assert set(products.splitlines()) == {"kda_tiny torch.bfloat16", "gdn_tiny torch.bfloat16"}


@pytest.mark.parametrize("model", [*WITH_PEERS, MAIN])
def test_a_batch_is_planned_for_each_large_model(model):
    training = Cases(settings={"micro_batch_size": "max", "hardware": "h100"}).large(model).config().training
    assert 1 < training.micro_batch_size == training.global_batch_size
