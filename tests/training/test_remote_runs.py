"""`remote_run_dir`, and runs that are read from a bucket. boto3 is the witness of what lies there."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
from buckets import KEY, SECRET, behind_a_proxy, variables
from support import ROOT, Command, cli, free_port, losses, plant, records, train, training

from primus_hybrid.bucket import Outage

SMALL = ["hybrid_layer_pattern=K-", "train_iters=8", "save_interval=2", "async_save=false", "max_restarts=0"]
"""Without restarts, the one rank trains in the command's own process, which has imported everything."""
ENDLESS = ["train_iters=100000", "lr_decay_iters=8"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(run, *SMALL).ok
    return run


@pytest.fixture
def remote(bucket):
    return f"remote_run_dir={bucket.url}/run"


def steps_in(bucket, prefix="run"):
    return [int(key.split("/")[-2][5:]) for key in bucket.keys(f"{prefix}/") if key.endswith("manifest.json")]


def local_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step_*[0-9]"))


def test_a_run_whose_folder_is_lost_resumes_from_the_bucket_with_its_metrics(tmp_path, bucket, remote, unbroken):
    first = train(tmp_path / "lost", *SMALL, remote, "exit_interval=6", "keep_last=1", "keep_steps=2").ok
    assert steps_in(bucket) == local_steps(tmp_path / "lost") == [2, 6]
    assert not bucket.keys("run/checkpoints/step_00000004")
    plan = cli(*training(tmp_path / "new", *SMALL, remote, "seq_length=64"), "--dry-run")
    plan.refused(f"{bucket.url}/run holds another run", "seq_length")
    second = train(tmp_path / "new", *SMALL, remote).ok
    assert "Restored step 6" in second.out and "resuming after step 6" in second.out
    assert losses(tmp_path / "new") == losses(unbroken)
    assert bucket.get("run/metrics.jsonl") == (tmp_path / "new/metrics.jsonl").read_bytes()
    written = [bucket.get(key) for key in bucket.keys("")] + [(first.out + second.out).encode()]
    written += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in written for secret in (KEY, SECRET))
    assert json.loads(cli("report", f"{bucket.url}/run", "--json").ok.out)["runs"][0]["attempts"] == 2


def test_commands_read_a_run_in_a_bucket_as_they_do_on_a_disk(tmp_path, bucket, unbroken):
    bucket.put_folder(unbroken, "a run")
    url, cache = f"{bucket.url}/a run", {"XDG_CACHE_HOME": tmp_path / "cache"}
    for command in (["eval", "--text", "The class", "--json"], ["batch"]):
        ours, theirs = (cli(command[0], f"{run}@4", *command[1:], env=cache).ok.out for run in (url, unbroken))
        assert ours.replace(url, "") == theirs.replace(str(unbroken), "")
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {"step_00000004"}
    train(tmp_path / "branch", *SMALL, f"branch={url}@4", env=cache).ok
    assert losses(tmp_path / "branch") == losses(unbroken)
    assert f"{url}@4" in (tmp_path / "branch/config.yaml").read_text()
    # A run that has saved no longer needs the bucket that it began from.
    train(tmp_path / "branch", *SMALL, f"branch={url}@4", "train_iters=9", env=variables(free_port())).ok
    cli("eval", f"{url}@5", "--text", "The").refused("has no checkpoint of step 5")


@pytest.mark.slow
def test_a_buckets_own_config_resumes_it_and_other_commands_take_its_url(tmp_path, bucket, remote, unbroken):
    url = f"{bucket.url}/run"
    train(tmp_path / "lost", *SMALL, remote, "exit_interval=4").ok
    cli("train", "--config", url, f"run_dir={tmp_path / 'new'}", "exit_interval=8").ok
    assert losses(tmp_path / "new") == losses(unbroken) and steps_in(bucket)[-1] == 8
    before = bucket.get("run/config.yaml")
    for source in (url, tmp_path / "new"):
        branch = tmp_path / f"branch{len(str(source))}"
        cli("train", "--config", source, f"branch={source}@4", f"run_dir={branch}", "lr=1e-3").ok
    assert bucket.get("run/config.yaml") == before
    train(tmp_path / "loaded", *SMALL, f"load={url}", "train_iters=1").ok
    cli("convert", url, "--to", "hf", "--native", "--out", tmp_path / "hf").ok
    cli("average", f"{url}@6", f"{url}@8", "--out", tmp_path / "mean").ok
    cli("generate", url, "--prompt", "The", "--max-new-tokens", "2").ok
    assert url in (cli("report", url, cwd=tmp_path).ok and (tmp_path / "report.html").read_text())


def fail_at_the_manifest_of_step_four():
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    plant("primus_hybrid.bucket.Location.upload", lambda place, _: place.key.endswith("04/manifest.json"), die)


def test_the_manifest_goes_last_and_nothing_is_pruned_before_it(tmp_path, bucket, remote):
    words = [*SMALL, remote, "keep_last=1", "train_iters=4"]
    train(tmp_path, *words, "exit_interval=2").ok
    assert train(tmp_path, *words, prepare=fail_at_the_manifest_of_step_four).code != 0
    assert bucket.keys("run/checkpoints/step_00000004")
    assert (steps_in(bucket), local_steps(tmp_path)) == ([2], [2, 4])
    assert "already done" in train(tmp_path, *words).ok.out
    assert steps_in(bucket) == local_steps(tmp_path) == [4]


@pytest.mark.slow
def test_an_outage_delays_the_upload_and_the_exit_but_not_the_training(tmp_path, bucket, remote, monkeypatch):
    with behind_a_proxy(bucket, monkeypatch) as proxy:
        train(tmp_path, *SMALL, remote, "exit_interval=2").ok
        proxy.switch_off()
        result = train(tmp_path, *SMALL, remote, "exit_interval=4", "distributed_timeout_minutes=0.1")
        result.refused("The last checkpoint is not in", code=1)
        command = Command(*training(tmp_path, *SMALL, remote, "keep_last=1"))
        command.wait_until(lambda: "Finished" in (command.output / "out").read_text())
        assert (steps_in(bucket), local_steps(tmp_path), command.process.is_alive()) == ([2], [2, 4, 6, 8], True)
        proxy.switch_on()
        command.result().ok
    assert steps_in(bucket) == local_steps(tmp_path) == [8]


def renew_often():
    from primus_hybrid.run import uploader

    uploader.REFRESH_SECONDS = 0.2


def test_two_jobs_cannot_share_a_bucket(tmp_path, bucket, remote):
    words = [*SMALL, *ENDLESS, remote, "save_interval=1000"]
    first = Command(*training(tmp_path / "first", *words), prepare=renew_often)
    first.wait_until(lambda: bucket.keys())
    train(tmp_path / "second", *words).refused("Another job on", f"is using {bucket.url}/run")
    # As if this job had been frozen for long, and another had taken it for dead.
    bucket.put("run/.lease.json", bucket.get("run/.lease.json").replace(b'"process": "', b'"process": "x'))
    first.result().refused("Another job has taken over", code=1)
    assert not steps_in(bucket)


def test_neither_another_run_nor_the_users_own_objects_are_replaced(tmp_path, bucket, remote, unbroken):
    bucket.put("mine/config.yaml", b"mine")
    train(tmp_path / "a", *SMALL, f"remote_run_dir={bucket.url}/mine").refused("holds a config.yaml")
    assert bucket.keys() == ["mine/config.yaml"]
    bucket.put("run/checkpoints/step_00000002/notes.txt", b"mine")
    train(tmp_path / "b", *SMALL, remote, "exit_interval=4", "keep_last=1").ok
    other = shutil.copytree(unbroken, tmp_path / "other")
    before = {key: bucket.get(key) for key in bucket.keys("")}
    train(other, *SMALL, remote).refused("holds a run at step 4 that is not the one in")
    assert {key: bucket.get(key) for key in bucket.keys("")} == before
    assert "run/checkpoints/step_00000002/notes.txt" in before


def test_a_damaged_checkpoint_in_the_bucket_makes_way_for_the_one_before(tmp_path, bucket, remote, unbroken):
    bucket.put_folder(unbroken, "run")
    part = "run/checkpoints/step_00000008/part_00000.safetensors"
    bucket.put(part, bucket.get(part)[:-1] + b"?")
    assert "@8 is damaged" in train(tmp_path, *SMALL, remote).ok.out
    assert losses(tmp_path) == losses(unbroken)
    assert bucket.get(part) == (tmp_path / part.removeprefix("run/")).read_bytes()


def test_what_the_folder_has_lost_comes_back_and_does_not_replace_the_buckets(tmp_path, bucket, remote, unbroken):
    train(tmp_path, *SMALL, remote, "exit_interval=6", "keep_last=1").ok
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "checkpoints/step_00000006/part_00000.safetensors").unlink()
    assert "Restored step 6" in train(tmp_path, *SMALL, remote).ok.out
    assert losses(tmp_path) == losses(unbroken)
    assert bucket.get("run/metrics.jsonl").count(b"\n") == 8


def lose_the_last_checkpoint():
    def lose(_, remote, run, *rest):
        shutil.rmtree(run.checkpoints_folder)

    plant("primus_hybrid.run.mirror.Mirror._upload", lambda _, remote, run, step, *rest: step == 8, lose)


def test_a_run_whose_last_checkpoint_is_lost_before_its_upload_has_failed(tmp_path, remote):
    train(tmp_path, *SMALL, remote, prepare=lose_the_last_checkpoint).refused("step 8 was lost", code=1)


def lose_the_folder_between_attempts():
    def lose(owner):
        shutil.rmtree(owner.run.path)
        os.kill(os.getpid(), signal.SIGTERM)

    plant("primus_hybrid.launch.owner.RunOwner.begin_attempt", lambda *_: True, lose)


@pytest.mark.slow
def test_sigterm_just_after_the_folder_is_lost_is_no_final_failure(tmp_path, remote):
    result = train(tmp_path / "run", *SMALL, remote, "max_restarts=1", prepare=lose_the_folder_between_attempts)
    assert result.code == 143


def refuse_manifests(log):
    def refuse(place, _):
        with log.open("a") as file:
            print(place.key.rpartition("/")[2], file=file)
        if place.key.endswith("manifest.json"):
            raise Outage("The quota is used up.")

    plant("primus_hybrid.bucket.Location.upload", lambda *_: True, refuse)


def test_an_upload_that_keeps_failing_sends_no_file_twice_and_ends(tmp_path, remote):
    words, log = [*SMALL, remote, "train_iters=2", "distributed_timeout_minutes=0.05"], tmp_path / "uploads"
    result = train(tmp_path / "run", *words, prepare=partial(refuse_manifests, log))
    result.refused("The last checkpoint is not in", "quota", code=1)
    assert log.read_text().count("part_00000") == 1 and log.read_text().count("manifest") > 1


def test_each_run_of_a_sweep_has_its_own_copy(bucket, remote):
    from primus_hybrid.config.sweep import combinations

    runs = combinations("quickstart", [remote, "seed=1,2"])
    assert [run.layers.values["checkpoint.remote_run_dir"] for run in runs] == [
        f"{bucket.url}/run/seed={seed}" for seed in (1, 2)
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "--config", "quickstart", "run_dir=s3://lab/run"], "as remote_run_dir"),
        (["train", "--config", "quickstart", "-m", "seed=1,2", "run_dir=s3://lab/run"], "must be on a disk"),
        (["train", "--config", "quickstart", "data_cache_path=gs://lab/cache"], "must be on a disk"),
        (["train", "--config", "quickstart", "remote_run_dir=backup/run"], "not a local path"),
        (["train", "--config", "quickstart", "remote_run_dir=ftp://lab/run"], "not ftp://"),
        (["train", "--config", "quickstart", "remote_run_dir=s3://id:hunter2@lab/run"], "credentials"),
        (["train", "--config", "quickstart", "load=s3://id:hunter2@lab/run@5"], "credentials"),
        (["convert", "run", "--to", "hf", "--out", "s3://lab/model"], "must be on a disk"),
        (["average", "a", "b", "--out", "s3://lab/mean"], "must be on a disk"),
        (["report", "run", "--out", "s3://lab/report.html"], "must be on a disk"),
    ],
)
def test_a_url_never_becomes_a_local_folder_or_shows_a_secret(tmp_path, words, message):
    result = cli(*words, cwd=tmp_path, env=variables(free_port())).refused(message)
    assert "hunter2" not in result.out + result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_bucket_that_is_missing_or_out_of_reach_is_named_before_the_first_step(tmp_path, bucket):
    train(tmp_path, *SMALL, "remote_run_dir=s3://no-such-bucket/run").refused("There is no bucket")
    result = train(tmp_path, *SMALL, f"remote_run_dir={bucket.url}/run", env=variables(free_port()))
    result.refused(f"Cannot reach {bucket.url}", code=1)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_a_real_server_refuses_a_wrong_key_which_is_not_shown(tmp_path, real_bucket):
    result = train(tmp_path, *SMALL, f"remote_run_dir={real_bucket.url}/run", env={"AWS_SECRET_ACCESS_KEY": "hunter2"})
    result.refused("was refused", "credentials")
    assert not any(secret in result.out + result.err for secret in (KEY, "hunter2"))


@pytest.mark.slow
@pytest.mark.extended
def test_ranks_under_torchrun_resume_from_the_bucket(tmp_path, real_bucket, unbroken):
    real_bucket.put_folder(unbroken, "run")
    words = training(tmp_path, *SMALL, f"remote_run_dir={real_bucket.url}/run", "train_iters=10")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, "-m", "primus_hybrid", *words], check=True)
    assert [record["step"] for record in records(tmp_path)] == list(range(1, 11))
    assert steps_in(real_bucket)[-1] == 10


@pytest.mark.slow
@pytest.mark.parametrize("server", ["bucket", pytest.param("real_bucket", marks=pytest.mark.extended)])
def test_a_run_of_two_nodes_survives_every_kind_of_fault(tmp_path, request, server):
    words = ["--bucket", f"{request.getfixturevalue(server).url}/soak", "--out", tmp_path / "soak", "--faults", "6"]
    done = subprocess.run([sys.executable, ROOT / "tools/soak", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + (tmp_path / "soak/struck.log").read_text()
    assert len(json.loads(done.stdout)["faults"]) == 6
    assert losses(tmp_path / "soak/struck") == losses(tmp_path / "soak/unbroken")
