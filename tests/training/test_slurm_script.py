"""The batch script, run by bash against stand-ins for Slurm's commands."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support import SHORT, cli, records

SLOW = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    commands = {
        "srun": 'shift; exec "$@"',
        "apptainer": 'while [ "$1" != env ]; do shift; done; exec "$@"',
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > {tmp_path}/asked; fi',
        "sbatch": f"cat > {tmp_path}/submitted",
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
    words = ["slurm", "--config", "ling_3_flash_BF16-pretrain.yaml", "--nodes", 8, f"run_dir={tmp_path}"]
    script = cli(*words, "--partition", "mi355x", "--sbatch", "comment=two words").ok.out
    for line in (
        "--nodes=8",
        "--gpus-per-node=8",
        "--partition=mi355x",
        '--comment="two words"',
        "--signal=B:USR1@600",
    ):
        assert f"#SBATCH {line}\n" in script
    cli(*words, "--job-name", "a\nrm -r x").refused("cannot stand in a batch script")
    cli(*words, "--nodes", 3).refused("needs 16 ranks")
