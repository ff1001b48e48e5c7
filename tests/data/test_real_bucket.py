"""Whole commands on data in SeaweedFS."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from buckets import SECRET, behind_a_proxy
from support import ROOT, Command, cli, losses, records, train, training

from primus_hybrid.data import ranges

pytestmark = [pytest.mark.slow, pytest.mark.extended]
TINY = ["model=gdn_tiny", "train_iters=6"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(name, documents):
    draw = random.Random(name)
    texts = ("".join(draw.choices("abcdef ", k=draw.randrange(5, 2000))) for _ in range(documents))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def prepared(*words):
    return cli("prepare", *words, "--tokenizer", "bytes").ok


def test_a_run_moves_between_the_disk_and_a_bucket(real_bucket):
    write_text("raw/web.jsonl", 300)
    write_text("raw/valid.jsonl", 20)
    real_bucket.put_folder(Path("raw"), "raw")
    roots = ".", real_bucket.url
    for root in roots:
        prepared(f"{root}/raw/valid.jsonl", "--out", f"{root}/valid")
        for job in ("0/2", "1/2"):
            printed = prepared(f"{root}/raw", "--out", f"{root}/web", "--shard", job).out
    assert f"train_data_path={real_bucket.url}/web" in printed
    on_disk, in_bucket = (
        [*TINY, f"train_data_path={root}/web", f"valid_data_path={root}/valid", "eval_iters=2"] for root in roots
    )
    train("disk", *on_disk).ok
    for data in (in_bucket, on_disk, in_bucket):
        train("moved", *data, "exit_interval=2").ok
    assert losses("moved") == losses("disk")
    assert records("moved")[-1]["val_loss"] == records("disk")[-1]["val_loss"]

    ours, theirs = (json.loads(cli("batch", f"{run}@5", "--json").ok.out)["samples"] for run in ("moved", "disk"))
    assert [it["token_ids"] for it in ours] == [it["token_ids"] for it in theirs]
    assert ours[0]["documents"][0]["file"].startswith(f"{real_bucket.url}/web/part-")
    scores = {cli("eval", "disk", "--data", f"{root}/valid", "--max-samples", 8, "--json").ok.out for root in roots}
    assert len(scores) == 1
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("moved").rglob("*") if path.is_file())


def lose_patience():
    ranges.PATIENCE_SECONDS = 0


@pytest.fixture
def long_run(real_bucket):
    """Its settings for data in the bucket, and the losses that it has on the disk."""
    write_text("web.jsonl", 20_000)
    prepared("web.jsonl", "--out", "data/web")
    real_bucket.put_folder(Path("data"), "data")
    # Seventeen shards are surveyed lightly, which leaves the tokens to be fetched during the run.
    on_disk, in_bucket = (
        ["model=gdn_tiny", "train_iters=60", "train_data_path=" + " ".join([f"{root}/data/web"] * 17)]
        for root in (".", real_bucket.url)
    )
    train("disk", *on_disk).ok
    return in_bucket, losses("disk")


def cut_off(proxy, *words, **options):
    command, metrics = Command(*training("run", *words), **options), Path("run/metrics.jsonl")
    command.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
    proxy.switch_off()
    return command


def test_a_run_waits_out_an_outage(real_bucket, long_run, monkeypatch):
    words, expected = long_run
    with behind_a_proxy(real_bucket, monkeypatch) as proxy:
        command = cut_off(proxy, *words)
        command.wait_until(lambda: "Waiting for it" in (command.output / "out").read_text())
        proxy.switch_on()
        command.result().ok
    assert losses("run") == expected


def test_a_long_outage_loses_no_step_and_is_no_mistake(real_bucket, long_run, monkeypatch):
    words, expected = long_run
    with behind_a_proxy(real_bucket, monkeypatch) as proxy:
        result = cut_off(proxy, *words, "max_restarts=0", prepare=lose_patience).result()
        done = len(losses("run"))
        result.refused("Cannot reach", f"stopped after step {done}. The checkpoint is in", code=1)
        proxy.switch_on()
        assert f"step {done}/" not in train("run", *words).ok.out
    assert losses("run") == expected


def test_a_bucket_out_of_reach_stops_the_start(real_bucket, monkeypatch):
    data = f"train_data_path={real_bucket.url}/web"
    train("run", *TINY, data, env={"AWS_SECRET_ACCESS_KEY": "another"}).refused("Check the credentials")
    train("run", *TINY, "train_data_path=s3://no-such-bucket/web").refused("s3://no-such-bucket")
    with behind_a_proxy(real_bucket, monkeypatch) as proxy:
        proxy.switch_off()
        train("run", *TINY, data).refused(f"Cannot reach {real_bucket.url}", code=1)


def test_the_benchmark_compares_the_samples_and_leaves_nothing(real_bucket):
    server = ["--endpoint", os.environ["AWS_ENDPOINT_URL"], "--bucket", real_bucket.name]
    small = ["--shards=17", "--tokens=100000", "--steps=4", "--rounds=1", "--delay-ms=1"]
    printed = subprocess.check_output([sys.executable, ROOT / "tools/bench_bucket", *server, *small], text=True)
    assert "bucket, steps 1 to 4" in printed
    assert not real_bucket.keys()
