"""`objective=align` and `objective=distill` through the command."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import cli, losses, records, train, training
from teacher_cases import STUDENT, TEACHER, moved, random_run, weights

from primus_hybrid import open_run
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.data.tokenizer import load_tokenizer

TEXTS = ["Documents of several lengths,", "so that", "a sample holds more than one of them and cuts the last."]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return random_run(tmp_path_factory.mktemp("teacher"), *TEACHER)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return random_run(tmp_path_factory.mktemp("student"), *STUDENT, "seed=5")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A Llama as a transformers folder, and a Qwen3 as a run. They differ in the norms of queries and keys."""
    import transformers

    folder, models = tmp_path_factory.mktemp("stock"), []
    sizes = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    for name in ("Llama", "Qwen3"):
        models.append(transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{name}Config")(**sizes)))
        models[-1].save_pretrained(folder / name)
        load_tokenizer("bytes").save(folder / name)
    cli("convert", folder / "Qwen3", "--to", "checkpoint", "--out", folder / "run", "--no-verify").ok
    return [f"load={folder / 'run'}", f"teacher={folder / 'Llama'}"], *models


def first_documents(run):
    """The inputs and labels of each document in the first step, and the number of all."""
    from primus_hybrid.config.resolve import finish
    from primus_hybrid.training.corpus import open_corpus

    tokens, starts = open_corpus(finish(open_run(run).config)).train.read(0, 4)
    for row, marks in zip(torch.from_numpy(tokens).long(), starts, strict=True):
        cuts = (np.flatnonzero(marks[1:-1]) + 1).tolist()
        yield from zip(row[:-1].tensor_split(cuts), row[1:].tensor_split(cuts), strict=True)


def on_texts(folder):
    (data := folder / "texts.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in TEXTS * 4))
    return [f"train_data_path={data}", f"valid_data_path={data}", "train_on_held_out=true", "train_iters=1", "lr=0"]


@torch.no_grad()
def test_both_objectives_log_what_the_layers_of_transformers_give(tmp_path, stock):
    words, llama, qwen = stock
    train(tmp_path / "align", *words, *on_texts(tmp_path), "objective=align").ok
    train(tmp_path / "distill", *words, *on_texts(tmp_path), "objective=distill", "distill_ce_weight=0.25").ok
    errors, kl, ce, documents = torch.zeros(2), 0, 0, list(first_documents(tmp_path / "align"))
    assert len(documents) > 4
    for tokens, labels in documents:
        theirs = llama(tokens[None], output_hidden_states=True)
        angles = llama.model.rotary_emb(theirs.hidden_states[0], torch.arange(len(tokens))[None])
        for index, stream in enumerate(theirs.hidden_states[:2]):
            layers = (model.model.layers[index] for model in (llama, qwen))
            wanted, found = (it.self_attn(it.input_layernorm(stream), angles, None)[0][0] for it in layers)
            ratios = (torch.cdist(found, wanted).diagonal() / (stream[0] + wanted).norm(dim=-1)) ** 2
            errors[index] += (ratios.sum() + 3 * ratios[0]) / 128
        log_q = qwen(tokens[None]).logits[0].log_softmax(-1)
        kl += F.kl_div(log_q, theirs.logits[0].softmax(-1), reduction="sum").item() / 128
        ce += F.nll_loss(log_q, labels, reduction="sum").item() / 128
    (aligned,), (distilled,) = records(tmp_path / "align"), records(tmp_path / "distill")
    logged = [aligned[name] for name in ("align_error/layers.0", "align_error/layers.2", "loss")]
    assert logged == pytest.approx([*errors.tolist(), errors.mean().item()], rel=1e-5)
    logged = [distilled[name] for name in ("kl", "ce_loss", "loss")]
    assert logged == pytest.approx([kl, ce, 0.75 * kl + 0.25 * ce], rel=1e-5)
    train(tmp_path / "plain", words[0], *on_texts(tmp_path)).ok
    assert aligned["val_loss"] == distilled["val_loss"] == records(tmp_path / "plain")[0]["val_loss"]


@pytest.mark.slow
def test_forked_ranks_take_a_teacher_from_a_transformers_folder(tmp_path, stock):
    for ranks in (1, 2):
        words = [*stock[0], "objective=distill", "train_iters=2", "--nproc", ranks]
        train(tmp_path / str(ranks), *words, env={"OMP_NUM_THREADS": 2}).ok
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), abs=1e-5)


def test_alignment_trains_the_new_mixers_alone_and_leaves_nothing_to_the_next_stage(tmp_path, teacher, student):
    aligned, after = tmp_path / "aligned", tmp_path / "after"
    rates = ["relative_lr=true", "lr=0.05", "lr_multipliers=[gdn.*=2,mlp.*=3]", "freeze=gdn.norm"]
    said = train(aligned, f"load={student}", "objective=align", f"teacher={teacher}", "train_iters=12", *rates).ok.out
    assert "mlp.*=3 in lr_multipliers has no effect" in said
    assert losses(aligned)[-1] < losses(aligned)[0] / 2
    changed = moved(student, aligned)
    assert {name.split(".")[1] for name in changed} == {"0", "4"}
    assert "layers.4.norm" in changed and "layers.0.norm" not in changed
    assert "takes its weights alone" in train(after, f"load={aligned}", "train_iters=1").ok.out
    config = open_run(after).config
    assert (config.training.objective, config.training.teacher) == ("next_token", None)
    assert (config.optimizer.freeze, config.optimizer.lr_multipliers, config.optimizer.relative_lr) == ([], [], False)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["align", "distill"])
def test_a_run_resumes_exactly_with_its_own_teacher_and_with_no_other(tmp_path, teacher, student, objective):
    own, whole, cut = (tmp_path / name for name in ("teacher", "whole", "cut"))
    train(own, f"load={teacher}", "train_iters=1").ok
    words = [f"load={student}", f"objective={objective}", f"teacher={own}", "train_iters=4", "relative_lr=true"]
    train(whole, *words).ok
    train(cut, *words, "exit_interval=1").ok
    train(own, f"load={teacher}", "train_iters=2").ok
    train(cut, *words, f"teacher={own}@2").refused("another teacher", f"{own}@1")
    train(cut, *words, "exit_interval=1").ok
    own.rename(elsewhere := tmp_path / "moved")
    train(own, f"load={teacher}", "train_iters=1", "seed=9").ok
    train(cut, *words).refused("the content of teacher", "has changed")
    cli("train", "--config", cut, f"teacher={elsewhere}@1", "exit_interval=null").ok
    assert losses(cut) == losses(whole)
    assert not moved(cut, whole)
    cli("report", cut, "--out", page := tmp_path / "report.html").ok
    assert {"align": "error against the teacher", "distill": "KL from the teacher"}[objective] in page.read_text()
    assert f"{objective} and the teacher `moved@1`" in open_checkpoint(cut).history[-1]
    train(tmp_path / "branch", f"branch={cut}@2", "objective=next_token", "train_iters=3").ok
    assert records(tmp_path / "branch")[2].keys().isdisjoint({"kl", "align_error/layers.0"})


def test_a_teacher_with_other_token_ids_is_refused(tmp_path, teacher, student):
    other = shutil.copytree(teacher, tmp_path / "other")
    text = (file := other / "tokenizer" / "tokenizer.json").read_text()
    file.write_text(text.replace('"a":97', '"a":98').replace('"b":98', '"b":97'))
    train(tmp_path / "run", f"load={student}", "objective=distill", f"teacher={other}").refused("97 is 'b' there")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["objective=align", "teacher=null"], "objective=align needs teacher="),
        (["objective=distill", "teacher={teacher}@7"], "has no checkpoint of step 7"),
        ([], "objective=next_token reads no teacher"),
        (["objective=align", "distill_ce_weight=0.5"], "does not read distill_ce_weight"),
        (["objective=distill", "distill_ce_weight=2"], "1 is the most"),
        (["objective=distill", "z_loss_coeff=1e-4"], "has no z-loss"),
        (["objective=align", "hybrid_layer_pattern=G-*-*-/*-"], "trains no multi-token prediction"),
        (["objective=align", "hybrid_layer_pattern=*-*-*-"], "nothing to train"),
        (["objective=align", "hybrid_layer_pattern=G-*-"], "6 sublayers of width 128, not 4"),
        (["objective=align", "hybrid_layer_pattern=GG*-*-"], "MLP at layers.1, where the student has GDN"),
        (["objective=align", "pipeline_model_parallel_size=2"], "pipeline_model_parallel_size=1"),
        (
            ["objective=distill", "hybrid_layer_pattern=-", "tensor_model_parallel_size=8"],
            "takes the student's layout, and for it tensor_model_parallel_size=8 does not divide",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_a_rank_starts(tmp_path, teacher, words, message):
    words = [word.format(teacher=teacher) for word in ("teacher={teacher}", *words)]
    cli(*training(tmp_path / "run", *STUDENT, *words, "mock_data=true"), "--dry-run").refused(message)


def test_alignment_on_real_data_needs_trained_weights(tmp_path, teacher):
    train(tmp_path / "run", *STUDENT, "objective=align", f"teacher={teacher}").refused("keep their random weights")


def test_a_teacher_that_is_not_here_is_assumed_by_a_plan_and_refused_by_a_launch(tmp_path):
    words = [*STUDENT, "objective=distill", f"teacher={tmp_path / 'elsewhere'}"]
    assert "A launch here would be refused" in cli("plan", "--config", "quickstart", *words).ok.err
    train(tmp_path / "run", *words).refused("elsewhere holds no checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["align", "distill"])
def test_bf16_stays_near_fp32(tmp_path, teacher, student, objective):
    words = [f"load={student}", f"objective={objective}", f"teacher={teacher}", "train_iters=2", "lr=1e-4"]
    for precision in ("fp32", "bf16"):
        train(tmp_path / precision, *words, f"precision={precision}", "diagnostics_interval=1").ok
    for found, right in zip(records(tmp_path / "bf16"), records(tmp_path / "fp32"), strict=True):
        for name in ("loss", "grad_norm", "grad_norm/layers.4", "weight_norm/layers.1"):
            assert found[name] == pytest.approx(right[name], rel=0.02), name


def test_the_plan_counts_the_teacher_and_the_frozen_tensors(teacher):
    def planned(*words):
        return json.loads(cli("plan", "--config", "quickstart", *STUDENT, *words, "--json").ok.out)

    plain, aligning = planned(), planned("objective=align", f"teacher={teacher}", "mock_data=true")
    assert "teacher" not in plain["memory"]
    assert aligning["memory"]["teacher"] == pytest.approx(4 * sum(map(torch.numel, weights(teacher).values())), rel=0.2)
    assert aligning["memory"]["optimizer"] == pytest.approx(8 * aligning["trained_parameters"], rel=0.01)
    assert aligning["trained_parameters"] < plain["trained_parameters"] == plain["parameters"]
