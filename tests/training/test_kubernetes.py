"""The manifest of a run. test_real_kubernetes.py gives it to a real API server, and test_two_machines.py runs it."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml
from pods import pod_of
from support import SHORT, cli, losses

from primus_hybrid import load_config

JOB = ["kubernetes", "--config", "quickstart", "--image", "rocm/primus:1", "--gpus-per-node", 2]
ELSEWHERE = "--volume=shared:/not-mounted-here"


def job_of(*words, **options):
    _, job = yaml.safe_load_all(cli(*JOB, *words, **options).ok.out)
    return job


def test_the_command_gets_the_users_text_as_text(tmp_path):
    text = 'it\'s "$(NNODES)" $$ $$(x) $HOME `touch mark` %s \\n'
    python = tmp_path / "a $(NNODES) python"
    python.write_text('#!/bin/sh\ncp "$5" frozen.yaml; printf %s "$MINE"\n')
    python.chmod(0o755)
    words = [f"--volume=shared:{tmp_path}", f"wandb_exp_name={text}", f"--env=MINE={text}", f"--python={python}"]
    command, variables, folder = pod_of(job_of(*words, "lr=0.02"), 0)
    image = {"PATH": os.defpath, "TMPDIR": str(tmp_path)}
    assert subprocess.check_output(command, env=image | variables, cwd=folder, text=True) == text
    config = load_config(tmp_path / "frozen.yaml")
    assert (config.logging.wandb_exp_name, config.optimizer.lr) == (text, 0.02)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("words", "limits"),
    [
        ([], {"amd.com/gpu": "2"}),
        (["hardware=h100", "--rdma=rdma/hca"], {"nvidia.com/gpu": "2", "rdma/hca": "1"}),
        (["hardware=cpu", "--resource=memory=8Gi"], {"memory": "8Gi"}),
    ],
)
def test_a_pod_asks_for_its_devices(words, limits):
    (container,) = job_of(ELSEWHERE, *words)["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == limits
    assert ("securityContext" in container) == ("rdma/hca" in limits)


def test_a_laptop_writes_only_the_manifest_and_its_own_files_do_not_count(tmp_path):
    (tmp_path / "runs/7B_new/tokenizer").mkdir(parents=True)
    words = [*JOB, ELSEWHERE, "run_dir=runs/7B_new", "train_data_path=web", "--out=job.yaml"]
    assert "Only the pods will check web" in cli(*words, cwd=tmp_path).ok.err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["7B_new", "job.yaml", "runs", "tokenizer"]
    _, job = yaml.safe_load_all((tmp_path / "job.yaml").read_text())
    assert (job["metadata"]["name"], pod_of(job, 0)[2]) == ("run-7b-new", "/not-mounted-here")
    cli(*words, "seed=2", cwd=tmp_path).refused("--overwrite")


def test_credentials_come_from_a_secret_alone(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [quickstart, _self_]\nhardware: {environment: {PASSED_ON: {value: '${oc.env:MY_TOKEN}'}}}\n"
    )
    words = [*JOB, ELSEWHERE, "--config", tmp_path / "mine.yaml"]
    shell = {"MY_TOKEN": "not-real", "AWS_SECRET_ACCESS_KEY": "not-real"}
    cli(*words, env=shell).refused("MY_TOKEN is not set", "--secret")
    text = cli(*words, "--secret=keys", env=shell).ok.out
    assert "not-real" not in text
    (container,) = list(yaml.safe_load_all(text))[1]["spec"]["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    for variable in ("AWS_SECRET_ACCESS_KEY=not-real", "HTTPS_PROXY=http://me:not-real@127.0.0.1:1"):
        assert "not-real" not in cli(*words, f"--env={variable}").refused("credential", "--secret").err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "lost with its pod"),
        ([ELSEWHERE, "run_dir=../run", "--force"], "lost with its pod"),
        ([ELSEWHERE, "run_dir=/run", "--nodes=2", "--gpus-per-node=1"], "would not share it"),
        ([f"{ELSEWHERE}:ro"], "read-only"),
        (["--volume=shared"], "CLAIM:/PATH"),
        ([ELSEWHERE, "train_data_path=/etc/passwd"], "on no --volume"),
        (["--volume=shared:{folder}", "train_data_path=web"], "nothing at web"),
        ([ELSEWHERE, "load=runs/first"], "not mounted here"),
        ([ELSEWHERE, "exit_interval=5"], "run unfinished"),
        ([ELSEWHERE, "--job-name=My_Job"], "no name for a Job"),
        ([ELSEWHERE, "--resource=memory"], "no resource and amount"),
        ([ELSEWHERE, "--config=kda_1B_BF16-pretrain"], "synthetic tokens"),
        ([ELSEWHERE, "memory_budget_gib=0.001"], "needs about"),
    ],
)
def test_a_job_that_would_fail_or_lose_its_run_is_not_written(tmp_path, words, complaint):
    cli(*JOB, *(word.format(folder=tmp_path) for word in words), cwd=tmp_path).refused(complaint)


@pytest.mark.slow
@pytest.mark.extended
def test_a_pod_with_only_its_data_on_a_volume_goes_on_from_the_bucket(tmp_path, bucket):
    words = [*SHORT, "hybrid_layer_pattern=K-", "hardware=cpu", "train_iters=2", "train_data_path=web.jsonl"]
    words += [f"run_dir={tmp_path}/run", f"remote_run_dir={bucket.url}/run", f"--volume=data:{tmp_path}/data:ro"]
    job = job_of(*words, "--secret=keys", f"--python={sys.executable}")
    assert bucket.env["AWS_SECRET_ACCESS_KEY"] not in str(job)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/web.jsonl").write_text("".join(f'{{"text": "{list(range(n))}"}}\n' for n in range(60)))
    command, variables, folder = pod_of(job, 0)
    environment = os.environ | variables | {"TMPDIR": str(tmp_path)}
    assert "step 1/2" in subprocess.check_output(command, env=environment, cwd=folder, text=True)
    first = losses(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert "step 1/2" not in subprocess.check_output(command, env=environment, cwd=folder, text=True)
    assert losses(tmp_path / "run") == first
