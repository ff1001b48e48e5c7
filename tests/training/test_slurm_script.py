"""The batch script, run by bash against stand-ins for Slurm's commands."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support import SHORT, cli, records

from primus_hybrid import load_config

SLOW = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    commands = {
        "srun": 'shift 2; exec "$@"',
        "apptainer": 'while [ "$1" != env ]; do shift; done; exec "$@"',
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > {tmp_path}/asked; fi',
        "sbatch": f"cat >> {tmp_path}/submitted",
    }
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "n1", "SLURM_NODEID": "0"}
    return os.environ | job | {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("ranks", "container"), [pytest.param(1, False, marks=SLOW), (2, False), pytest.param(2, True, marks=SLOW)]
)
def test_the_warning_signal_saves_and_requeues(tmp_path, cluster, ranks, container):
    name = "it's $(touch mark); a run"
    words = ["--config", "quickstart", *SHORT, "hybrid_layer_pattern=K-", "train_iters=100000", f"run_dir={name}"]
    words += ["--container", "image.sif", "--python", sys.executable] * container
    cli("slurm", *words, "--gpus-per-node", ranks, "--out", "job.sh", "--submit", cwd=tmp_path, env=cluster).ok
    assert (tmp_path / "submitted").read_text() == (tmp_path / "job.sh").read_text()
    job = subprocess.Popen(["bash", tmp_path / "job.sh"], env=cluster, stdout=subprocess.DEVNULL)
    metrics = tmp_path / name / "metrics.jsonl"
    while job.poll() is None and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.1)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(120) == 0
    assert (tmp_path / "asked").read_text() == "requeue 42\n"
    assert (tmp_path / name / "checkpoints" / f"step_{len(records(tmp_path / name)):08d}").is_dir()
    assert not (tmp_path / "mark").exists()


def test_the_script_asks_for_what_was_given(tmp_path):
    words = [
        "slurm",
        "--config",
        "ling_3_flash_BF16-pretrain.yaml",
        "--nodes",
        8,
        f"run_dir={tmp_path}",
        "mock_data=true",
    ]
    script = cli(*words, "--partition", "mi355x", "--sbatch", "comment=two words").ok.out
    for line in (
        "--nodes=8",
        "--gpus-per-node=8",
        "--partition=mi355x",
        '--comment="two words"',
        "--signal=B:USR1@600",
        "--mem=0",
    ):
        assert f"#SBATCH {line}\n" in script
    assert "--mem=0" not in cli(*words, "--sbatch", "mem-per-gpu=100G").ok.out
    cli(*words, "--job-name", "a\nrm -r x").refused("cannot stand in a batch script")
    cli(*words, "--nodes", 3).refused("needs 16 ranks")


def test_a_job_that_would_fail_or_train_on_nothing_is_not_written(tmp_path):
    words = ["slurm", "--config", "ling_3_flash_BF16-pretrain.yaml", "--nodes", 8, f"run_dir={tmp_path / 'run'}"]
    cli(*words).refused("50 steps on synthetic tokens", "train_data_path")
    cli(*words, "train_data_path=0.5 builtin:pydoc 0.5 nowhere").refused("No data at nowhere", "--force")
    cli(*words, "mock_data=true", "valid_data_path=x", "hardware=h100", "--nodes", 2).refused("needs about")
    cli(*words, "mock_data=true", "--nodes", 2, "seq_length=131072").refused("needs about", "mi355x")
    assert not list(tmp_path.iterdir())
    cli(*words, "train_data_path=nowhere", "--force").ok


@SLOW
def test_the_job_keeps_its_config_and_requeues_at_exit_interval_until_it_is_done(tmp_path, cluster):
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart]\nlr: 0.001\nlr_decay_style: constant\n")
    words = [
        "--config",
        "mine.yaml",
        *SHORT,
        "hybrid_layer_pattern=K-",
        "train_iters=4",
        "exit_interval=2",
        "run_dir=r",
    ]
    cli("slurm", *words, "--gpus-per-node", 1, "--out", "job.sh", cwd=tmp_path).ok
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart]\nlr: 0.5\n")
    for requeues in (True, False):
        (tmp_path / "asked").unlink(missing_ok=True)
        subprocess.run(["bash", tmp_path / "job.sh"], env=cluster, check=True)
        assert (tmp_path / "asked").exists() == requeues
    assert [record["lr"] for record in records(tmp_path / "r")] == [0.0005, 0.001, 0.001, 0.001]


@SLOW
@pytest.mark.extended
def test_a_turn_goes_on_from_the_bucket_when_the_folder_is_lost(tmp_path, cluster, bucket):
    words = ["--config", "quickstart", *SHORT, "hybrid_layer_pattern=K-", "train_iters=4", "exit_interval=2"]
    script = cli(
        "slurm", *words, "run_dir=r", f"remote_run_dir={bucket.url}/r", "--gpus-per-node=1", cwd=tmp_path
    ).ok.out
    assert f"--output={tmp_path}/slurm-%j.log" in script
    turn = {"args": ["bash", "-c", script], "env": cluster | bucket.env, "text": True}
    assert "step 1/4" in subprocess.check_output(**turn)
    shutil.rmtree(tmp_path / "r")
    assert "resuming after step 2" in subprocess.check_output(**turn)
    assert [record["step"] for record in records(tmp_path / "r")] == [1, 2, 3, 4]


def test_a_sweep_is_submitted_as_one_job_for_each_run(tmp_path, cluster):
    words = ["slurm", "--config", "quickstart", "-m", "lr=1e-3,3e-3", "seed=1,2", "--gpus-per-node=2", "run_dir=sweep"]
    cli(*words, cwd=tmp_path).refused("--submit")
    cli(*words, "--submit", cwd=tmp_path, env=cluster).ok
    frozen = re.findall(r"train --config '?([^'\s]+)", (tmp_path / "submitted").read_text())
    configs = [load_config(path) for path in frozen]
    assert [(c.optimizer.lr, c.training.seed) for c in configs] == [(1e-3, 1), (1e-3, 2), (3e-3, 1), (3e-3, 2)]
    assert [c.checkpoint.run_dir for c in configs[:2]] == ["sweep/lr=0.001_seed=1", "sweep/lr=0.001_seed=2"]


def test_the_overlay_of_the_nodes_gpu_reaches_a_config_that_was_frozen_without_one(tmp_path, monkeypatch):
    cli("slurm", "--config", "kda_1B_BF16-pretrain", "train_data_path=builtin:pydoc", "run_dir=r", cwd=tmp_path).ok
    monkeypatch.setattr("primus_hybrid.config.compose.detected_profile", lambda: "mi300x")
    config = load_config(next((tmp_path / "r").glob("job-*.yaml")))
    assert (config.training.max_micro_batch_size, config.training.global_batch_size) == (56, 64)
    assert not config.parallel.overlap_grad_reduce


@SLOW
def test_a_ladder_has_one_job_for_each_width_which_trains_its_decays_after_its_stable_run(tmp_path, cluster):
    words = ["ladder", "--config", "quickstart", *SHORT, "hybrid_layer_pattern=-", "split=9,1", "eval_samples=8"]
    words += ["max_restarts=0", "run_dir=a ladder", "--widths", 8, 16, 24, "--tokens-per-parameter", 1, 1.5, 2]
    cli(*words, "--gpus-per-node=1", "--out", "job.sh", "--submit", cwd=tmp_path, env=cluster).ok
    assert (tmp_path / "submitted").read_text().count("#!/bin/bash") == 3
    for command in re.findall(r"^take_turn .* primus_hybrid (.*)", (tmp_path / "job-width=8.sh").read_text(), re.M):
        cli(*shlex.split(command), cwd=tmp_path, env={"GPUS_PER_NODE": 1}).ok
    decays = sorted((records(folder) for folder in tmp_path.glob("a ladder/width=8_tokens=*")), key=len)
    stable = records(tmp_path / "a ladder/width=8_stable")
    assert [len(decay) for decay in decays] == [6, 9, 12] and all(decay[:4] == stable[:4] for decay in decays)
    (tmp_path / "submitted").unlink()
    cli(*words, "--gpus-per-node=1", "--submit", cwd=tmp_path, env=cluster).ok
    assert re.findall(r"--job-name=(\S+)", (tmp_path / "submitted").read_text()) == [
        "width_16_stable",
        "width_24_stable",
    ]
