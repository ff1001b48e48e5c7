"""The GPU check's stages, its result file and its exit status. `test_bench_runs.py` runs it on the CPU."""

import json
import sys

import pytest
from simulated_runs import simulate
from support import ROOT, Result

from primus_hybrid.bench import check_stages, corpus, gpu_check, results
from primus_hybrid.bench.check_cases import MAIN, Cases
from primus_hybrid.bench.check_report import CheckReport
from primus_hybrid.bench.process import Children, Failure

MACHINE = {"device": "a CPU", "profile": "cpu", "threads": 2, "versions": {"torch": "2"}, "matmul_tflops": {}}
PEER = {"name": "theirs", "micro_batch_size": 2, "tokens_per_s": 400.0, "losses": [5.0, 4.0]}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: Result(gpu_check.main(["--tiny", *words]), *capsys.readouterr())


def answer_with(monkeypatch, peer):
    def call(children, task, **arguments):
        return MACHINE if task == "machine" else peer(arguments["overrides"])

    monkeypatch.setattr(Children, "call", call)


def read(path):
    return json.loads(path.read_text())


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
        report.begin(section)
        report.add(section, entry | {"status": "ok"})
        report.finish(1, 0)
        return results.load(tmp_path / "out.json")

    record(MACHINE, "peers", PEER | {"case": "ours"})
    both = record(MACHINE, "cases", {"name": "ours", "tokens_per_s": 600.0})
    assert both["cases"][0]["peer"]["speedup"] == 1.5
    other = record(MACHINE | {"device": "another"}, "cases", {"name": "ours", "tokens_per_s": 900.0})
    assert "peer" not in other["cases"][0]
    assert [read(path) for path in tmp_path.glob("out-earlier-*.json")] == [both]


def test_an_fp8_run_is_compared_with_the_bf16_peer_of_its_model(tmp_path, monkeypatch):
    def run_case(case, *_, **__):
        speed = {"fp8": 600.0, None: 500.0}[case.settings.get("precision")]
        figures = dict.fromkeys(("tflops", "mfu", "matmul_share", "peak_memory_bytes", "predicted_memory_bytes"), 1)
        return {"name": case.name, "status": "ok", "tokens_per_s": speed, "losses": [5.0, 4.0], **figures}

    answers = {"machine": MACHINE, "corpus": {"data": "tokens", "documents_per_row": 1}, "peer": PEER}
    monkeypatch.setattr(Children, "call", lambda _, task, **__: dict(answers[task]))
    monkeypatch.setattr(check_stages, "run_case", run_case)
    stages = ["gdn_1B-fp8", "kda_1B-fp8", "gdn_1B-peer", "gdn_1B"]
    assert gpu_check.run_stages(stages, Cases(tiny=True), tmp_path / "out.json", None)
    ratios = {case["stage"]: case.get("peer", {}).get("speedup") for case in read(tmp_path / "out.json")["cases"]}
    assert ratios == {"gdn_1B-fp8": 1.5, "kda_1B-fp8": None, "gdn_1B": 1.25}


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
