"""The Python interface: callbacks, objectives, and a program that does several things in a row."""

import json
import os
import runpy
import sys
from functools import partial

import pytest
import torch
from support import ROOT, SHORT, cli, losses, on_ranks, records

import primus_hybrid as ph
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.config.proportions import at_base_width

SMALL = [*SHORT, "hybrid_layer_pattern=K-", "hidden_size=32", "train_iters=4", "adam_eps=1e-6"]


def config(run, *words):
    return ph.load_config(ROOT / "examples/configs/quickstart.yaml", [*SMALL, f"run_dir={run}", *words])


def _program(function, *args):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    return function(*args)


def program(function, *args):
    """In a process of its own that no launcher has started."""
    return on_ranks(1, _program, function, *args, seconds=120)[0]


def several_things(folder):
    os.chdir(folder)
    (folder / "quickstart.yaml").write_text("this: [is not ours")
    cuda, kind = torch.Tensor.cuda, torch.nn.Parameter.type
    first = config("first")
    first.optimizer.lr = 1e-5
    run = ph.train(first)
    assert (run.saved_steps, run.metrics()[-1]["lr"], first.optimizer.min_lr) == ([4], 1e-6, 3e-4)
    ph.load_model(run).logits(torch.tensor([[1, 2, 3]])).sum().backward()
    assert (torch.Tensor.cuda, torch.nn.Parameter.type) == (cuda, kind)
    longer = ph.open_run("first").config
    longer.training.train_iters = 6
    assert ph.train(longer, nproc=2).saved_steps == [4, 6]
    assert len(run.at(4).metrics()) == 4
    exported = ph.export(run.at(4), "hf")
    assert (exported.source, exported.max_logit_difference < 1e-4) == ("first@4", True)
    return ph.evaluate(run, text="The class"), ph.generate(run, "The", max_new_tokens=5)


def test_a_program_trains_loads_trains_on_two_ranks_and_gets_what_the_commands_print(tmp_path):
    scored, sampled = program(several_things, tmp_path)
    assert scored == json.loads(cli("eval", "first", "--text", "The class", "--json", cwd=tmp_path).ok.out)
    words = ["generate", "first", "--prompt", "The", "--max-new-tokens", 5, "--json"]
    assert sampled == json.loads(cli(*words, cwd=tmp_path).ok.out)
    cli("doctor", cwd=tmp_path).ok


class Diary(ph.Callback):
    def __init__(self):
        self.seen = []

    def on_model(self, model):
        model.chunks[0].decoder.layers[0].layer.o_proj.weight.requires_grad_(False)

    def before_step(self, training):
        self.seen.append(("before", training.step))

    def after_backward(self, training):
        self.seen.append("backward")

    def after_step(self, training, record):
        record["mine"] = torch.tensor(training.step * 10)
        if training.step == 2 and training.leads:
            training.stop()

    def on_end(self, training):
        self.seen.append(("end", training.run_dir.name))


def with_a_callback(run, nproc):
    ph.train(config(run, "save_interval=1"), nproc=nproc, callbacks=[diary := Diary()])
    return diary.seen


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_callback_logs_stops_and_freezes_a_weight_that_is_still_saved(tmp_path, nproc):
    seen = program(with_a_callback, run := tmp_path / "run", nproc)
    assert seen == [("before", 1), "backward", ("before", 2), "backward", ("end", "run")] * (nproc == 1)
    assert [record["mine"] for record in records(run)] == [10, 20]
    cli("train", "--config", run, "train_iters=3").ok
    first, second, thawed = (open_checkpoint(f"{run}@{step}").read("layers.0.o_proj") for step in (1, 2, 3))
    assert torch.equal(first, second) and first.any() and not torch.equal(second, thawed)


class SmallStates(ph.Objective):
    figures = ("square",)

    def targets(self, tokens, starts, config):
        labels, weights = super().targets(tokens, starts, config)
        return labels, weights * (labels != ord(" "))

    def loss(self, head, batch):
        total, sums = super().loss(head, batch)
        square = (head.hidden()[:, 0].square() + head.logits()[:, 200].square()) @ batch.weights[0]
        return total + square, sums | {"square": square}


def with_an_objective(run, nproc, *words):
    return ph.train(config(run, *words), nproc=nproc, objective=SmallStates()).metrics()


@pytest.fixture(scope="module")
def penalised(tmp_path_factory):
    program(with_an_objective, run := tmp_path_factory.mktemp("penalised"), 1)
    return run


@pytest.mark.parametrize(
    "layout",
    [
        "tensor_model_parallel_size=2 sequence_parallel=true",
        *map(
            partial(pytest.param, marks=pytest.mark.slow),
            [f"{kind}_parallel_size=2" for kind in ("tensor_model", "pipeline_model", "context")],
        ),
    ],
)
def test_an_objective_is_the_same_in_every_layout(penalised, tmp_path, layout):
    found = program(with_an_objective, tmp_path, 2, *layout.split())
    for name in ("loss", "square", "grad_norm"):
        assert [record[name] for record in found] == pytest.approx([r[name] for r in records(penalised)], rel=2e-5)


def test_an_objective_is_minimised_and_its_run_takes_no_other(penalised):
    squares = [record["square"] for record in records(penalised)]
    assert squares[-1] < 0.9 * squares[0]
    cli("train", "--config", penalised, "train_iters=9").refused("SmallStates is not one of ours")
    cli("train", "--config", penalised, "train_iters=9", "objective=next_token").refused("objective was", "branch=")


class Nothing(ph.Objective):
    def targets(self, tokens, starts, config):
        labels, weights = super().targets(tokens, starts, config)
        return labels, weights * 0


def without_tokens(run):
    with pytest.raises(ph.RunError, match="every token was masked"):
        ph.train(
            config(run, "valid_data_path=builtin:pydoc", "train_on_held_out=true", "eval_interval=1", "eval_iters=1"),
            objective=Nothing(),
        )


def test_a_step_without_a_token_to_learn_from_has_no_loss(tmp_path):
    program(without_tokens, tmp_path)
    assert losses(tmp_path) == [None] * 4 and records(tmp_path)[0]["val_loss"] is None


def recipe(run):
    sys.argv = ["steer.py", *SMALL, "lr=3e-2", "train_iters=500", "mock_data=true", f"run_dir={run}"]
    runpy.run_path(ROOT / "recipes/steer.py", run_name="__main__")


def test_the_recipe_stops_at_its_target(tmp_path):
    program(recipe, tmp_path)
    *_, before, last = records(tmp_path)
    assert before["smooth_loss"] >= 2.5 > last["smooth_loss"] and 0 < last["entropy"] < 5


def mixer_with_an_option(run):
    mixer = runpy.run_path(ROOT / "recipes/custom_mixer.py")

    class Scaled(mixer["GatedConv"]):
        def forward(self, x, documents):
            return super().forward(x, documents) * self.context.model.conv_gain

    class Shape(mixer["GatedConvShape"]):
        pass

    ph.register_mixer("S", Shape, Scaled, options={"conv_gain": 1.0})
    assert not ph.train(config(run / "plain")).config.values().keys() & {"model.conv_gain"}
    gains = [ph.train(config(run / str(gain), "hybrid_layer_pattern=S-", f"conv_gain={gain}")) for gain in (0, 50)]
    assert gains[1].config.model.conv_gain == 50.0
    assert gains[0].metrics()[0]["loss"] != gains[1].metrics()[0]["loss"]
    with pytest.raises(ph.UserError, match=r"conv_gain was 50\.0 and is 2\.0"):
        ph.train(config(run / "50", "hybrid_layer_pattern=S-", "conv_gain=2"))
    wide = config(run / "wide", "hybrid_layer_pattern=S-", "conv_gain=2", "use_mup=true", "mup_base_hidden_size=16")
    assert at_base_width(wide.model).conv_gain == 2
    with pytest.raises(ValueError, match="a setting already"):
        ph.register_mixer("T", Shape, Scaled, options={"lr": 1.0})


def test_a_registered_mixer_has_settings_of_its_own(tmp_path):
    program(mixer_with_an_option, tmp_path)
    cli("report", tmp_path / "50").ok
    cli("train", "--config", tmp_path / "50").refused("has 'S' where a layer belongs")


class SumOfSteps(ph.Callback):
    def __init__(self, factor):
        self.factor, self.total = factor, 0

    def after_update(self, training, record):
        self.total += self.factor * training.step
        record[f"total_{self.factor}"] = self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def on_checkpoint(self, training, step):
        assert open_checkpoint(f"{training.run_dir}@{step}").manifest.callbacks
        with (training.run_dir / f"heard-{self.factor}-{os.environ['RANK']}").open("a") as file:
            file.write(f"{step} ")


VALIDATED = ["split=90,10", "eval_interval=1", "eval_iters=1"]


class KeepsValidations(ph.Callback):
    def __init__(self, stop_at):
        self.stop_at, self.seen = stop_at, []

    def after_step(self, training, record):
        self.seen.append(record["val_loss"])
        record["seen"] = list(self.seen)
        if training.step == self.stop_at:
            training.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def keep_validations(run, stop_at, *words):
    ph.train(config(run, *VALIDATED, *words), callbacks=[KeepsValidations(stop_at)])


@pytest.mark.parametrize("cut", ["by the callback", "by exit_interval", "before the line is logged"])
def test_a_callback_sees_each_validation_once_across_a_resume(tmp_path, cut):
    stop_at, words = (2, []) if cut == "by the callback" else (None, ["exit_interval=2"])
    program(keep_validations, tmp_path, stop_at, *words)
    assert len(records(tmp_path)) == 2
    if cut == "before the line is logged":
        metrics = tmp_path / "metrics.jsonl"
        metrics.write_text(metrics.read_text().splitlines(keepends=True)[0])
    program(keep_validations, tmp_path, stop_at)
    logged = [record["val_loss"] for record in records(tmp_path)]
    assert [record["seen"] for record in records(tmp_path)] == [logged[:count] for count in (1, 2, 3, 4)]


def sum_the_steps(run, *words):
    ph.train(config(run, "save_interval=1", "keep_last=1", *words), nproc=2, callbacks=[SumOfSteps(1), SumOfSteps(10)])


def test_a_callback_keeps_its_state_and_hears_of_each_whole_checkpoint(tmp_path):
    program(sum_the_steps, tmp_path, "exit_interval=2")
    program(sum_the_steps, tmp_path)
    assert [(it["total_1"], it["total_10"]) for it in records(tmp_path)] == [(1, 10), (3, 30), (6, 60), (10, 100)]
    assert (tmp_path / "heard-1-0").read_text() == "1 2 3 4 "
    assert (
        "callback SumOfSteps/2, which this launch lacks" in cli("train", "--config", tmp_path, "train_iters=5").ok.out
    )
