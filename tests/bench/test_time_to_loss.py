"""Time to loss: its arithmetic on curves made by hand, its refusals, and one very small comparison."""

import json

import pytest
from support import cli

from primus_hybrid.bench import time_to_loss

SMALL = ["quickstart", "model=llama_tiny", "seq_length=32", "train_iters=8", "lr_warmup_iters=1", "eval_iters=1"]


def run(variant, seed, losses, seconds=1.0, batch=100):
    points = [
        {"step": 10 * n, "tokens": 10 * n * batch, "seconds": 10 * n * seconds, "val_loss": loss}
        for n, loss in enumerate(losses, 1)
    ]
    return {"variant": variant, "seed": seed, "status": "ok", "curve": points}


def test_each_seed_has_the_baselines_last_loss_as_its_target():
    runs = [run("old", 1, [4, 3, 2.5, 2]), run("old", 2, [4, 3.5, 3.2, 3]), run("new", 1, [3, 2, 1], seconds=2)]
    runs += [run("new", 2, [3, 2, 1], seconds=2), run("luck", 1, [2.1, 2.01]), run("luck", 2, [1])]
    runs += [{"variant": "old", "seed": 3, "status": "failed"}, run("new", 3, [1])]
    old, new, luck = summaries = time_to_loss.summarise(runs, ["old", "new", "luck"])
    assert (old["steps"]["mean"], old["seconds_ratio"]["mean"], new["reached"], new["seeds"]) == (40, 1, 2, 2)
    assert new["steps"] == {"mean": 15, "least": 10, "most": 20}
    assert new["steps_ratio"] == {"mean": 3, "least": 2, "most": 4}
    assert new["seconds_ratio"] == {"mean": 1.5, "least": 1, "most": 2}
    assert (luck["reached"], luck["steps"], luck["seconds_ratio"]) == (1, None, None)
    *table, verdict = time_to_loss.lines(summaries)
    assert "1.50 (1.00-2.00)" in table[2]
    assert verdict.startswith("`luck` never reached the final loss of `old` with seed 1,")


def test_a_larger_batch_may_gain_steps_and_lose_tokens():
    runs = [run("small", 1, [4, 3, 2.5, 2]), run("large", 1, [3, 2], batch=400)]
    _, large = summaries = time_to_loss.summarise(runs, ["small", "large"])
    assert (large["tokens"]["mean"], large["steps_ratio"]["mean"], large["tokens_ratio"]["mean"]) == (8000, 2, 0.5)
    assert "2.00 (2.00-2.00)  0.50 (0.50-0.50)" in time_to_loss.lines(summaries)[2]


def test_compiling_and_skipped_steps_are_not_training_time():
    records = [{"step": 1, "seconds": 90}, {"step": 2, "seconds": 2, "val_loss": 3.0}, {"step": 3, "skipped": True}]
    records += [{"step": 4, "seconds": 4, "val_loss": 2.0}]
    assert [(point["step"], point["seconds"]) for point in time_to_loss.curve(records)] == [(2, 4), (4, 8)]


def test_a_variant_wins_over_the_common_settings_and_validates_on_the_same_samples():
    names = ["", "global_batch_size=16 train_iters=40"]
    variants = time_to_loss.make_variants("quickstart", ["split=90,10,0", "train_iters=100"], names, None)
    trainings = [variant.config.training for variant in variants]
    assert [(it.train_iters, it.eval_interval, it.eval_samples) for it in trainings] == [(100, 5, 256), (40, 5, 256)]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--variants lr=1e-3 lr=2e-3", "needs validation data"),
        ("split=90,10,0 --variants lr=1e-3", "at least two"),
        ("split=90,10,0 --variants lr=1e-3 lr=1e-3", "at least two"),
        ("split=90,10,0 --variants lr=1e-3 optimiser=muon", "optimizer"),
        ("split=90,10,0 --variants lr=1e-3 seq_length=64", "another seq_length"),
        ("split=90,10,0 --variants lr=1e-3 seed=2", "--seeds"),
        ("split=90,10,0 --variants lr=1e-3 lr=2e-3 --seeds 1 1", "different"),
        ("valid_data_path=absent.jsonl --variants lr=1e-3 lr=2e-3", "absent.jsonl"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(tmp_path, words, said):
    cli("bench", "--time-to-loss", *SMALL, *words.split(), cwd=tmp_path).refused(said)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_better_rate_arrives_sooner_and_a_worse_one_never(tmp_path):
    variants = ["--variants", "lr=3e-4", "lr=3e-3", "lr=1e-5 min_lr=1e-6", "--seeds", "1"]
    run = cli("bench", "--time-to-loss", *SMALL, "split=90,10,0", *variants, "--json", cwd=tmp_path).ok
    report = json.loads(run.out)
    baseline, better, worse = report["variants"]
    assert (baseline["steps"]["mean"], better["steps"]["mean"] < 8, worse["reached"]) == (8, True, 0)
    assert baseline["tokens"]["mean"] == 8 * 8 * 32
    assert "`lr=1e-5 min_lr=1e-6` never reached" in run.err
    assert [json.loads(path.read_text()) for path in tmp_path.glob("runs/bench/*")] == [report]
