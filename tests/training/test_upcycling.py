"""`upcycle` and its recipe, on a tiny Transformer that is trained here."""

import json
import os
import runpy
import shutil
import signal
import sys
from functools import partial

import pytest
from support import ROOT, Command, cli, losses, plant, train
from teacher_cases import random_run, weights

from primus_hybrid import evaluate
from primus_hybrid.checkpoint import open_checkpoint, write_imported_run
from primus_hybrid.config import Config
from primus_hybrid.errors import UserError
from primus_hybrid.upcycle.recipe import RecipeRecord

TEACHER = ["model=llama_tiny", "hybrid_layer_pattern=*-*-*-", "hidden_size=64", "ffn_hidden_size=128"]
TEACHER += ["num_attention_heads=4", "num_query_groups=2"]
DATA = ["--data", "builtin:pydoc", "--seq-length", 64]
STAGES = ["--samples", 16, "--align-tokens", 1280, "--distill-length", 128, "--distill-tokens", 640]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    run = tmp_path_factory.mktemp("upcycling") / "teacher"
    batch = ["seq_length=64", "global_batch_size=8", "micro_batch_size=8", "max_position_embeddings=512"]
    train(run, *TEACHER, *batch, "optimizer=muon", "lr=1e-2", "lr_warmup_iters=20", "train_iters=200").ok
    return run


def loss_of(run):
    return evaluate(run, data="builtin:pydoc", seq_length=64, max_samples=32)["loss"]


def without_mixers(teacher, layers):
    """The teacher, with these layers' attention adding nothing. A random mixer would start about there."""
    silent, folder = [f"layers.{2 * layer}.o_proj" for layer in layers], teacher.with_name(f"without{layers}")
    if not folder.exists():
        tensors = ((name, tensor * (name not in silent)) for name, tensor in weights(teacher).items())
        write_imported_run(folder, Config(model=open_checkpoint(teacher).config.model), tensors)
        shutil.copytree(teacher / "tokenizer", folder / "tokenizer")
    return folder


@pytest.mark.slow
def test_each_mixer_takes_the_place_of_attention(teacher, tmp_path):
    whole, silent = loss_of(teacher), loss_of(without_mixers(teacher, [0, 2]))
    for mixer, symbol in (("gdn", "G"), ("kda", "K"), ("mamba", "M")):
        words = ["--mixer", mixer, "--keep-layers", 1, "--out", tmp_path / mixer, "--json"]
        result = json.loads(cli("upcycle", teacher, *DATA, *words).ok.out)
        assert result["pattern"] == f"{symbol}-*-{symbol}-"
        assert loss_of(tmp_path / mixer) - whole < (silent - whole) / 3
        old, new = weights(teacher), weights(tmp_path / mixer)
        assert all(new[name].equal(old[name]) for name in old if not name.startswith(("layers.0.", "layers.4.")))


def test_a_layer_that_does_nothing_is_the_first_to_go(tmp_path):
    source = without_mixers(random_run(tmp_path / "teacher", *TEACHER), [1])
    words = ["upcycle", source, *DATA, "--samples", 4, "--keep", 2, "--out", tmp_path / "run"]
    out = cli(*words).ok.out
    assert "Pattern: *-G-*-" in out and out.count("keeps attention") == 2 and "does not copy" in out
    assert "Cache, values a token 192 128" in " ".join(out.split())
    cli(*words).refused("--overwrite")
    cli(*words[:-1], source, "--overwrite").refused("is not an earlier result")
    mean = tmp_path / "mean"
    cli("average", source, tmp_path / "teacher", "--out", mean).ok
    cli("upcycle", mean, *words[2:-1], mean, "--overwrite").refused("holds the source")


def _as_the_recipe(words, then):
    """Takes the place of `primus-cli` in a process that `Command` starts."""
    if then:
        then()
    sys.argv = ["upcycle.py", *map(str, words)]
    try:
        runpy.run_path(str(ROOT / "recipes/upcycle.py"), run_name="__main__")
    except SystemExit as end:
        sys.stdout.flush()
        os._exit(end.code)


def recipe(*words, then=None):
    return Command(prepare=partial(_as_the_recipe, words, then)).result()


def stop_in_the_second_stage():
    def is_due(stepper, step, *_):
        return stepper.config.run.path.name == "distill" and step == 2

    plant("primus_hybrid.training.step.Stepper.train", is_due, lambda *_: os.kill(os.getpid(), signal.SIGINT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "kind"),
    [
        (["--mixer", "gdn", "--stock"], "qwen3_5_text"),
        (["--mixer", "kda", "--attention", "mla"], "bailing_hybrid"),
        (["--mixer", "mamba", "--nproc", 2], "granitemoehybrid"),
    ],
)
def test_the_recipe_ends_closer_to_the_teacher_than_it_began(design, kind, teacher, tmp_path):
    up, longer = tmp_path / "it's up", ["--align-tokens", 6400, "--distill-tokens", 2560]
    out = recipe(teacher, *DATA, *STAGES, *longer, *design, "--keep-layers", 1, "--out", up).ok.out
    assert f"({kind}, fp32). Verified" in out and "Loss at 512 tokens" in out
    assert (up / "model.gguf").exists() == ("--stock" in design)
    assert json.loads((up / "comparison.json").read_text())["lines"][-2]["teacher"] == 192
    whole = loss_of(teacher)
    assert loss_of(up / "hf") - whole < (loss_of(up / "calibrated") - whole) * 0.75


@pytest.mark.slow
def test_the_recipe_goes_on_where_it_stopped(teacher, tmp_path):
    words, out = [teacher, *DATA, *STAGES], tmp_path / "stopped"
    recipe(*words, "--out", tmp_path / "whole").ok
    recipe(*words, "--out", out, then=stop_in_the_second_stage).refused("The same command goes on", code=1)
    assert len(losses(out / "distill")) == 2 and not (out / "hf").exists()
    recipe(*words, "--out", out, "--mixer", "kda").refused("mixer=gdn", "kda")
    recipe(*words, "--out", out, "--align-tokens", 0).refused("align was made with tokens=1280")
    assert "Calibrating" not in recipe(*words, "--out", out).ok.out
    assert (out / "hf/model.safetensors").read_bytes() == (tmp_path / "whole/hf/model.safetensors").read_bytes()


def test_the_recipe_refuses_before_it_calibrates(tmp_path):
    words = [random_run(tmp_path / "teacher", *TEACHER), *DATA, "--out", tmp_path / "up"]
    recipe(*words, "lrr=1").refused("lrr")
    recipe(*words, "train_iters=5").refused("The recipe decides train_iters")
    recipe(*words, "--held-out", tmp_path / "absent.jsonl").refused("absent.jsonl")
    assert not (tmp_path / "up").exists()
    (tmp_path / "up/align").mkdir(parents=True)
    recipe(*words).refused("holds align, which this recipe did not write")


@pytest.mark.slow
def test_the_recipe_knows_its_inputs_by_content_and_spares_edits(tmp_path):
    def write(name, word):
        (data / name).write_text("".join(json.dumps({"text": f"{word} {n} " * 20}) + "\n" for n in range(12)))

    (data := tmp_path / "data").mkdir()
    write("a.jsonl", "learnt")
    write("b.jsonl", "judged")
    source, out = random_run(tmp_path / "teacher", *TEACHER), tmp_path / "${seed}"
    words = [source, "--data", data, "--held-out", data / "b.jsonl", "--out", out, "--samples", 2, "--seq-length", 32]
    words += ["--align-tokens", 32, "--distill-tokens", 0, "--distill-length", 32]
    recipe(*words).ok
    assert len(losses(out / "align")) == 1
    # What is held out is no part of what was learnt, so only the edit stands in the way.
    write("b.jsonl", "another")
    (out / "hf/README.md").write_text("Mine.")
    recipe(*words).refused("have changed since we wrote them: README.md")
    write("a.jsonl", "changed")
    recipe(*words).refused(f"the data {data}", "other content")
    shutil.rmtree(source)
    random_run(source, *TEACHER, "seed=1")
    recipe(*words).refused(f"the source {source}@0", "other content")
    (out / "recipe.json").write_text(json.dumps({"stages": {"calibrated": {"extra": 1}}}))
    recipe(*words).refused("extra=1")


def test_the_recipe_does_not_judge_on_text_that_it_learns_from(tmp_path):
    (book := tmp_path / "book.txt").write_text("One long document. " * 100)
    words = [random_run(tmp_path / "teacher", *TEACHER), "--data", book, "--out", tmp_path / "up"]
    recipe(*words).refused("--held-out FILE", "--train-on-held-out")
    recipe(*words, "--held-out", shutil.copy(book, tmp_path / "copy.txt")).refused("--train-on-held-out")


@pytest.mark.slow
def test_mla_survives_bf16_and_an_ordinary_rate(teacher, tmp_path):
    cli("upcycle", teacher, *DATA, "--keep", 3, "--attention", "mla", "--out", tmp_path / "mla").ok
    before = loss_of(tmp_path / "mla")
    train(tmp_path / "on", f"load={tmp_path / 'mla'}", "precision=bf16", "seq_length=64", "lr=3e-4", "train_iters=5").ok
    cli("convert", tmp_path / "on", "--to", "hf", "--out", tmp_path / "hf").ok
    assert max(before, loss_of(tmp_path / "hf")) < loss_of(teacher) + 0.05


def test_a_stage_that_was_removed_cannot_be_made_anew_under_a_later_one(tmp_path):
    record = RecipeRecord({"calibrated": {"keep": 1}, "align": {"tokens": 32}})
    other = {"calibrated": {"keep": 2}, "align": {"tokens": 32}}
    record.refuse_other_arguments(tmp_path, other)
    (tmp_path / "align/checkpoints/step_00000001").mkdir(parents=True)
    record.refuse_other_arguments(tmp_path, record.stages)
    with pytest.raises(UserError, match="align was made with keep=1, and now it would be 2"):
        record.refuse_other_arguments(tmp_path, other)
