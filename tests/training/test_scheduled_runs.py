"""A run with a schedule is the chain of branches that makes the same changes by hand."""

import json

import pytest
from support import cli, losses, records, train

from primus_hybrid.report.runs import RunData
from primus_hybrid.training.step_samples import step_samples

pytestmark = pytest.mark.slow

COMMON = [
    *("width=64", "hybrid_layer_pattern=K-+-", "train_tokens=1792", "split=80,20,0", "repeat_share=0.25"),
    *("lr_warmup_iters=null", "lr_warmup_tokens=512", "lr_decay_style=WSD", "lr_wsd_decay_tokens=768"),
    *("eval_interval=3", "eval_samples=4", "save_interval=1"),
]
SCHEDULES = ["step_batch_size_schedule=0:4 200:8", "blend_schedule=700:late=3,first=1 1280:late=1"]
"""The batch grows after step 2, the blend changes after steps 4 and 6, and the run ends with step 8."""


def blend(folder, first, late):
    return f"train_data_path=[{late},late={folder / 'late.jsonl'},{first},first={folder / 'first.jsonl'}]"


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduled")
    for name, count in (("first", 200), ("late", 5)):
        lines = (json.dumps({"text": f"{name} {number} " * 5}) for number in range(count))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder, train(folder / "run", *COMMON, blend(folder, 1, 0), *SCHEDULES).ok


def figures(run):
    return [[record.get(name) for name in ("tokens", "lr", "loss", "val_loss")] for record in records(run)]


def test_it_logs_what_the_chain_of_branches_does(scheduled, tmp_path):
    folder, _ = scheduled
    train(tmp_path / "0", *COMMON, blend(folder, 1, 0), "exit_interval=2").ok
    stages = [(2, "global_batch_size=8"), (4, blend(folder, 1, 3)), (6, blend(folder, 0, 1))]
    for number, (step, change) in enumerate(stages):
        parent, run = tmp_path / str(number), tmp_path / str(number + 1)
        cli("train", "--config", parent, f"branch={parent}@{step}", change, "exit_interval=2", f"run_dir={run}").ok
    assert figures(folder / "run") == figures(run)
    assert [record["tokens"] for record in records(run)] == [128, 256, 512, 768, 1024, 1280, 1536, 1792]
    for step in (2, 5, 8):
        assert step_samples(f"{folder / 'run'}@{step}")["samples"] == step_samples(f"{run}@{step}")["samples"]


def test_it_goes_on_from_any_step_and_in_another_layout(scheduled, tmp_path):
    folder, _ = scheduled
    parent, run = folder / "run", tmp_path / "run"
    cli("train", "--config", parent, f"branch={parent}@1", "exit_interval=4", f"run_dir={run}").ok
    cli("train", "--config", run, "exit_interval=5").ok
    cli("train", "--config", run, "exit_interval=null").ok
    assert figures(run) == figures(parent)
    cli("train", "--config", parent, f"branch={parent}@1", f"run_dir={tmp_path / 'two'}", "--nproc", 2).ok
    assert losses(tmp_path / "two") == pytest.approx(losses(parent), abs=1e-5)


def test_a_branch_with_another_batch_meets_the_blend_at_the_same_tokens(scheduled, tmp_path):
    folder, _ = scheduled
    parent, run = folder / "run", tmp_path / "run"
    cli("train", "--config", parent, f"branch={parent}@3", "global_batch_size=4", f"run_dir={run}").ok

    def samples(run):
        steps = range(1, len(records(run)) + 1)
        return [sample for step in steps for sample in step_samples(f"{run}@{step}")["samples"]]

    ours = samples(run)
    assert (len(records(run)), ours) == (13, samples(parent))
    assert {sample["source"] for sample in ours[:24]} == {"first", "generated repeats"}
    assert {sample["source"] for sample in ours[40:]} == {"late", "generated repeats"}


def test_the_console_and_the_report_follow_it(scheduled):
    folder, result = scheduled
    assert "8 steps of (4 to step 2, then 8) x 32" in result.out
    assert "The run repeats late" in result.out + result.err
    for record, batch in zip(records(folder / "run"), [4, 4, 8], strict=False):
        assert record["tokens_per_s"] * record["seconds"] == pytest.approx(32 * batch)
    assert [(event.step, event.text) for event in RunData.read(folder / "run").events] == [
        (2, "After this step: the global batch is 8."),
        (4, "After this step: the blend is late 75.0%, first 25.0%."),
        (6, "After this step: the blend is late 100.0%."),
    ]
