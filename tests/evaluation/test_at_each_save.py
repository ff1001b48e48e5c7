"""Recall and tasks inside a run."""

import html
import importlib.util
import json
import os
import signal
from functools import partial, partialmethod

import pytest
from local_tasks import write_task
from support import cli, losses, plant, records, train

SMALL = ["hidden_size=32", "ffn_hidden_size=64", "seq_length=64", "train_iters=3", "save_interval=2", "adam_eps=1e-6"]
# Weights this large let the context decide the scores, and make some answers right by chance.
SMALL += ["init_method_std=0.3"]
RECALL = ["eval_recall=true", "eval_recall_samples=16"]
needs_lm_eval = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="uv sync --group lm-eval")


def evaluated(record):
    return {name: value for name, value in record.items() if name.startswith(("recall/", "task/"))}


def test_what_cannot_be_evaluated_is_refused_before_training(tmp_path):
    train(tmp_path, *RECALL).refused("seq_length of at least 48")
    train(tmp_path, *SMALL, *RECALL, "save_checkpoints=false").refused("save_checkpoints", "eval_recall")
    train(tmp_path, *SMALL, *RECALL, "mock_data=true", "vocab_size=300").refused("no tokenizer", "eval_recall")
    assert not (tmp_path / "metrics.jsonl").exists()


def with_tasks_of(folder):
    """In place of lm-eval's own, which take long to list."""
    from lm_eval.tasks import TaskManager

    TaskManager.__init__ = partialmethod(TaskManager.__init__, include_path=folder, include_defaults=False)


@needs_lm_eval
@pytest.mark.slow
def test_a_task_that_would_fail_at_the_first_save_fails_before_step_1(tmp_path):
    write_task(tmp_path, "writing", generation_kwargs={"num_beams": 2, "max_gen_toks": 4})
    run, known = tmp_path / "run", partial(with_tasks_of, tmp_path)
    train(run, *SMALL, "eval_tasks=writing,writign", "--nproc=2", prepare=known).refused("'writign'", "writing?")
    train(run, *SMALL, "eval_tasks=writing", prepare=known).refused("eval_tasks", "writing", "num_beams=2")
    chat = "eval_apply_chat_template=true"
    train(run, *SMALL, "eval_tasks=writing", chat, prepare=known).refused("eval_tasks", "no chat template")
    assert not (run / "metrics.jsonl").exists()


LAYOUTS = {
    "DP, TP": [
        *("--nproc=4", "tensor_model_parallel_size=2", "sequence_parallel=true", "overlap_param_gather=true"),
        *("hybrid_layer_pattern=K-+-", "reset_at_documents=false", "logits_scaling=0.25"),
    ],
    "interleaved PP, CP by state": [
        *("--nproc=4", "pipeline_model_parallel_size=2", "virtual_pipeline_model_parallel_size=2"),
        *("context_parallel_size=2", "linear_cp_mode=chunkwise", "hybrid_layer_pattern=GKM*", "mamba_head_dim=16"),
    ],
    "EP, MTP": ["--nproc=2", "model=ling_tiny", "expert_model_parallel_size=2"],
}


@needs_lm_eval
@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_save_gets_one_processs_scores_and_training_is_unchanged(tmp_path, layout):
    # Its score is a checksum of the sampled texts.
    (tmp_path / "checksum.py").write_text(
        "import zlib\nscore = lambda _, texts: {'sum': zlib.crc32(texts[0].encode())}"
    )
    sampled = {"generation_kwargs": {"until": ["e"], "max_gen_toks": 6, "temperature": 0.7}}
    sampled |= {"metric_list": [{"metric": "sum", "aggregation": "mean", "higher_is_better": True}]}
    tasks = [write_task(tmp_path, kind) for kind in ("last_word", "whole") if layout != "EP, MTP"]
    with open(writing := write_task(tmp_path, "writing", **sampled), "a") as file:
        file.write("process_results: !function checksum.score\n")
    tasks.append(writing)
    run, plain = tmp_path / "run", tmp_path / "plain"
    said = train(run, *SMALL, *LAYOUTS[layout], *RECALL, f"eval_tasks=[{','.join(tasks)}]").ok.out
    train(plain, *SMALL, *LAYOUTS[layout]).ok
    assert losses(run) == losses(plain)
    ours, theirs = (sorted(it.glob("checkpoints/*3/*.safetensors")) for it in (run, plain))
    assert ours and [file.read_bytes() for file in ours] == [file.read_bytes() for file in theirs]
    assert [bool(evaluated(record)) for record in records(run)] == [False, True, True]
    assert "step 2/3  recall/copy  16: " in said
    options = ["--recall", "--max-samples", "16", "--json", "--tasks", *tasks]
    alone = json.loads(cli("eval", f"{run}@2", *options).ok.out)
    expected = {f"recall/{row['task']}/{row['distance']}": row["accuracy"] for row in alone["recall"]}
    for task, figures in alone["tasks"].items():
        expected |= {f"task/{task}/{name}": value for name, value in figures.items()}
    assert any(row["accuracy"] for row in alone["recall"])
    assert evaluated(records(run)[1]) == pytest.approx(expected, rel=1e-4)


def signal_while_scoring():
    plant(
        "primus_hybrid.evaluation.scorer.Scorer._pack", lambda *_: True, lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    )


@pytest.mark.slow
def test_a_signal_cuts_it_short_and_the_next_launch_makes_up_for_it(tmp_path):
    words = [*SMALL, *RECALL, "hybrid_layer_pattern=K-"]
    result = train(tmp_path, *words, prepare=signal_while_scoring)
    assert result.code == 143 and "Stopped at step 2" in result.out
    assert not evaluated(records(tmp_path)[-1])
    train(tmp_path, *words).ok
    assert [(record["step"], len(evaluated(record))) for record in records(tmp_path)] == [(1, 0), (2, 4), (3, 4)]


def with_a_broken_head():
    plant(
        "primus_hybrid.evaluation.scorer._SomeTokens.logits",
        lambda *_: True,
        lambda head: head._all.fill_(float("nan")),
    )


@pytest.mark.slow
def test_logits_that_are_not_finite_give_no_score(tmp_path):
    said = train(tmp_path, *SMALL, *RECALL, "hybrid_layer_pattern=K-", prepare=with_a_broken_head).ok.out
    assert "warning: step 2: The model's logits are not finite" in said and not any(map(evaluated, records(tmp_path)))
    cli("eval", tmp_path, "--recall", prepare=with_a_broken_head).refused("not finite", code=1)


def test_the_report_shows_recall_and_tasks(tmp_path):
    train(run := tmp_path / "run", *SMALL, *RECALL, "hybrid_layer_pattern=K-").ok
    name, rows = "task/<script>$x$/acc", records(run)
    rows[1][name] = 0.625
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("report", run, "--out", tmp_path / "report.html").ok
    page = (tmp_path / "report.html").read_text()
    assert "Recall by distance, as last measured: lookup" in page and "Recall at 32 tokens: copy" in page
    assert f"<th>recall/copy/32</th><td>{rows[2]['recall/copy/32']:.4g} (step 3)</td>" in page
    assert f"<th>{html.escape(name)}</th><td>0.625 (step 2)</td>" in page and "<script>" not in page
