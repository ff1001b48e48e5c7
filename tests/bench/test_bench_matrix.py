"""Matrix files, Slurm jobs, the gate and comparisons. Nothing here trains."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from primus_hybrid.bench import results, runner
from primus_hybrid.bench.matrix import MATRICES, Case, load_matrix
from primus_hybrid.bench.process import Children, Failure, train_command
from primus_hybrid.bench.runner import busiest_kernels
from primus_hybrid.bench.slurm import write_jobs
from primus_hybrid.cli import main
from primus_hybrid.errors import UserError

TINY = {"experiment": "quickstart", "hardware": "cpu"}
MACHINE = {"device": "a CPU", "profile": "cpu", "threads": 2, "versions": {"torch": "2"}, "matmul_tflops": {"fp32": 1}}


def write_matrix(path, *cases, **more):
    path.write_text(yaml.safe_dump({"cases": list(cases), **more}))
    return path


@pytest.mark.parametrize("name", ["small", "length", pytest.param("nightly", marks=pytest.mark.slow)])
def test_shipped_matrices_are_valid(name):
    assert len(load_matrix(MATRICES / f"{name}.yaml")) >= 3


def test_lists_are_axes_and_the_batch_follows_the_layout(tmp_path):
    entry = {"seq_length": [32, 64], "layout": [{}, {"tensor_model_parallel_size": 2}], "micro_batch_size": 3}
    cases = load_matrix(write_matrix(tmp_path / "m.yaml", entry, common=TINY | {"devices": 4, "accumulation": 2}))
    batches = {case.name: case.config().training.global_batch_size for case in cases}
    assert len(batches) == 4
    assert batches["quickstart cpu mbs=3 seq=32 accumulation=2 devices=4"] == 24
    assert batches["quickstart cpu mbs=3 seq=64 tp=2 accumulation=2 devices=4"] == 12


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"seq_lenght": 8}, "entry 1.*seq_lenght.*seq_length"),
        ({"experiment": None}, "names no experiment"),
        ({"steps": 3}, "larger than warmup_steps"),
        ({"nodes": 0}, "nodes is 0"),
        ({"precision": []}, "empty list"),
        ({"seq_length": [8, 8]}, "listed twice"),
        ({"micro_batch_size": "most"}, "auto or max"),
        ({"micro_batch_size": 1, "layout": {"context_parallel_size": 2}}, "multiple of 2"),
    ],
)
def test_a_bad_matrix_is_refused(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        load_matrix(write_matrix(tmp_path / "m.yaml", TINY | entry))


@pytest.mark.parametrize(
    "words",
    [
        ["smal"],
        ["--only", "absent"],
        ["--compare", __file__],
        ["--replay", "kda_operator", "--kernels", "chunked:chunk=3"],
    ],
)
def test_a_bad_command_exits_2(words, capsys):
    assert main(["bench", *words]) == 2
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize("losses", [[5, 4, float("nan")], [5, None, 3], [5, 4, 6], [5, 5, 5]])
def test_the_gate_wants_a_finite_falling_loss(losses):
    runner.require_falling_loss([5, 6, 4])
    with pytest.raises(Failure, match="loss"):
        runner.require_falling_loss(losses)


def test_a_case_with_wrong_kernels_never_trains(tmp_path):
    class WrongKernels(Children):
        def within(self, seconds):
            return self

        def call(self, task, **arguments):
            return [{"name": "kda", "ok": False, "error": 0.5, "detail": "gradient 4"}]

    result = runner.run_case(Case("quickstart", {"hardware": "cpu"}), WrongKernels(tmp_path, deadline=0), {})
    assert result == {
        "name": "quickstart cpu",
        "status": "failed",
        "reason": "kda differs from the reference by 5.0e-01: gradient 4",
    }


def test_the_largest_batch_is_lowered_until_it_fits(monkeypatch):
    def train(case, *_):
        if (size := case.config().training.micro_batch_size) > 20:
            raise Failure(f"error: Out of memory at micro_batch_size={size}.")
        return size

    monkeypatch.setattr(runner, "_train", train)
    assert 15 <= runner._train_what_fits(Case("quickstart", {"micro_batch_size": "max"}), None, False) <= 20
    with pytest.raises(Failure, match="micro_batch_size=32"):
        runner._train_what_fits(Case("quickstart", {"micro_batch_size": 32}), None, False)


def test_a_child_that_hangs_is_stopped_with_its_own_children(tmp_path):
    with pytest.raises(Failure, match="stopped after 1 s"):
        Children(tmp_path).within(1).run(["sh", "-c", "sleep 600 & echo $!; wait"])
    (log,) = tmp_path.glob("failed-*.log")
    pid, deadline = int(log.read_text()), time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(pid)


def fake_program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


def test_a_slurm_job_keeps_the_users_text_as_text(tmp_path, monkeypatch):
    hostile = tmp_path / "it's $(touch hacked) `touch hacked`"
    hostile.mkdir()
    monkeypatch.chdir(hostile)
    matrix = write_matrix(hostile / "m.yaml", TINY | {"nodes": 2, "wandb_exp_name": "a\n#SBATCH; $(touch hacked)"})
    (case,) = load_matrix(matrix)
    fake_program(tmp_path, "scontrol", "printf 'first\\nsecond\\n'")
    fake_program(tmp_path, "python", 'printf "%s\\0" "$MASTER_ADDR" "$@"')
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    (job,) = write_jobs([case], matrix, hostile / "jobs", profile=False)
    assert "#SBATCH --nodes=2\n" in job.read_text()
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "x", "SLURM_JOB_ID": "7"}
    seen = subprocess.check_output(["bash", job], env=slurm, text=True).split("\0")[:-1]
    options = [str(matrix), f"--only={case.name}", f"--out={job.with_suffix('.json')}"]
    assert seen == ["first", "-m", "primus_hybrid", "bench", *options]
    assert not list(tmp_path.rglob("hacked"))


def test_each_node_of_a_case_learns_its_rank(tmp_path, monkeypatch):
    fake_program(tmp_path, "srun", 'shift 2; for node in 0 1; do SLURM_NODEID=$node "$@"; done')
    fake_program(tmp_path, "python", 'echo "$NODE_RANK of $NNODES: $3 $4 $5"')
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    command = train_command(["--config", "quickstart"], devices=4, nodes=2)
    seen = subprocess.check_output(command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    assert seen.splitlines() == ["0 of 2: train --nproc 4", "1 of 2: train --nproc 4"]


def save_speeds(path, **speeds):
    figures = dict.fromkeys(["tflops", "mfu", "matmul_share", "peak_memory_bytes", "predicted_memory_bytes"], 1)
    cases = [
        {"name": name, "status": "ok" if speed else "failed", "reason": "NaN", "tokens_per_s": speed, **figures}
        for name, speed in speeds.items()
    ]
    results.save(results.new_report(MACHINE) | {"cases": cases}, path)
    return str(path)


def test_a_comparison_flags_slower_and_newly_failing_cases(tmp_path, capsys):
    before = save_speeds(tmp_path / "before.json", same=100, slower=100, broken=100)
    save_speeds(tmp_path / "jobs/a.json", same=97, slower=90)
    save_speeds(tmp_path / "jobs/b.json", broken=None, new=1)
    assert main(["bench", "--show", str(tmp_path / "jobs"), "--compare", before, "--json"]) == 1
    out, err = capsys.readouterr()
    flagged = {entry["name"]: entry["regression"] for entry in json.loads(out)["comparison"]}
    assert flagged == {"same": False, "slower": True, "broken": True}
    assert "-10.0%  slower   REGRESSION" in err
    assert main(["bench", "--show", str(tmp_path / "jobs/a.json"), "--compare", before, "--tolerance", "0.2"]) == 0


def test_a_profile_counts_each_microsecond_once(tmp_path):
    def profile(*events):
        keys = ("cat", "name", "ts", "dur")
        trace = [{"ph": "X", "tid": 1, **dict(zip(keys, event, strict=True))} for event in events]
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": trace}))
        return [(row["name"], row["calls"], row["share"]) for row in busiest_kernels(tmp_path / "trace.json")]

    host = [("cpu_op", "linear", 0, 60), ("cpu_op", "mm", 5, 50), ("cpu_op", "mm", 60, 40)]
    assert profile(*host) == [("mm", 2, 0.9), ("linear", 1, 0.1)]
    assert profile(*host, ("kernel", "gemm", 0, 30), ("kernel", "scan", 10, 10)) == [
        ("gemm", 1, 0.75),
        ("scan", 1, 0.25),
    ]
