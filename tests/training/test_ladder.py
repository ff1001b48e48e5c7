"""Very small ladders that really train."""

import json
import re

import pytest
from support import SHORT, cli, records, train

TINY = ["hybrid_layer_pattern=-", "split=9,1", "eval_samples=8", "max_restarts=0", "lr_decay_style=WSD"]
LADDER = ["ladder", "--config", "quickstart", *SHORT, *TINY, "run_dir=ladder", "--widths", 8, 16, 24]
LENGTHS = ["--tokens-per-parameter", 1, 1.5, 2]


def curve(run_dir):
    return [(record["loss"], record["lr"], record.get("val_loss")) for record in records(run_dir)]


@pytest.mark.slow
def test_a_ladder_resumes_and_each_rung_is_the_run_of_its_width_and_length(tmp_path):
    stopped = cli(*LADDER, *LENGTHS, "exit_interval=10", cwd=tmp_path).ok.out
    assert re.search(r"width=24_stable +stopped +10\b", stopped) and stopped.count("not begun") == 6
    first = (tmp_path / "ladder/width=8_stable/metrics.jsonl").read_bytes()
    assert len(re.findall(r"^width=\S+ +done ", cli(*LADDER, *LENGTHS, cwd=tmp_path).ok.out, re.M)) == 12
    assert (tmp_path / "ladder/width=8_stable/metrics.jsonl").read_bytes() == first

    figures = json.loads(cli("report", "ladder", "--json", cwd=tmp_path).ok.out)
    rung = figures["rungs"][4]
    assert (len(figures["rungs"]), len(figures["runs"]), rung["width"]) == (9, 12, 16)
    train(tmp_path / "alone", *TINY, "width=16", f"train_iters={rung['steps']}", "micro_batch_size=4").ok
    assert curve(tmp_path / "ladder" / rung["name"]) == curve(tmp_path / "alone")

    cli("train", "--config", "ladder/experiment.yaml", "exit_interval=1", cwd=tmp_path).ok
    assert len(records(tmp_path / "ladder/experiment")) == 1


def test_data_that_a_rung_would_repeat_is_said_before_anything_trains(tmp_path):
    (tmp_path / "few.jsonl").write_text("".join(json.dumps({"text": f"{n:099}"}) + "\n" for n in range(100)))
    # 9,000 tokens train. The widest rung has 6,936 parameters, and the experiment 25,600 tokens.
    words = [*LADDER, "train_data_path=few.jsonl"]
    cli(*words, "--tokens-per-parameter", 2, 4, 8, cwd=tmp_path).refused("width=24_tokens=", "would read few 6.1 times")
    assert not (tmp_path / "ladder").exists()
    said = cli(*words, *LENGTHS, "--out", "job.sh", "--gpus-per-node", 1, cwd=tmp_path).ok.err
    assert "it reads few 1.5" in said and "The experiment reads few 2.8" in said
    assert len(json.loads(cli("report", "ladder", "--json", cwd=tmp_path).ok.out)["caveats"]) == 2
