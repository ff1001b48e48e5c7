"""Going back, skipping, changing and comparing, with the commands that the manual gives."""

import itertools
import json
import re
import shutil
from functools import partial

import pytest
import torch
import yaml
from support import SHORT, cli, losses, plant, records, train

from primus_hybrid.checkpoint import open_checkpoint

TINY = ["model=ling_tiny", "hybrid_layer_pattern=K-+E", "hidden_size=32", "ffn_hidden_size=32", "num_experts=8"]
TINY += ["moe_router_num_groups=1", "moe_router_group_topk=1", "lr=1e-3"]
PARENT = [
    *TINY,
    "train_iters=8",
    "save_interval=2",
    "valid_data_path=builtin:pydoc",
    "train_on_held_out=true",
    "eval_interval=4",
    "eval_iters=2",
]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("parent"), *PARENT).ok
    return run


@pytest.fixture
def copied(parent, tmp_path):
    return shutil.copytree(parent, tmp_path / "run")


def column(run, name):
    return [record.get(name) for record in records(run)]


def branch(parent, step, run, *words):
    return cli("train", "--config", parent, f"branch={parent}@{step}", f"run_dir={run}", *words)


def samples(run, step):
    return json.loads(cli("batch", f"{run}@{step}", "--json").ok.out)["samples"]


def test_an_unchanged_branch_logs_its_parents_losses_and_then_needs_it_no_more(copied, parent, tmp_path):
    """The command repeats none of the parent's settings."""
    words = ["train", "--config", "quickstart", f"branch={copied}@2", f"run_dir={tmp_path / 'b'}", "micro_batch_size=2"]
    assert f"a branch of {copied}@2" in cli(*words, "exit_interval=5", "tensorboard=false").ok.out
    shutil.rmtree(copied)
    cli(*words, "tensorboard=false").ok
    for name in ("step", "tokens", "loss", "grad_norm", "lr", "val_loss", "expert_load"):
        assert column(tmp_path / "b", name) == column(parent, name)


@pytest.mark.parametrize("layout", ["tensor_model_parallel_size=2", "expert_model_parallel_size=2"])
def test_a_branch_in_another_layout(parent, tmp_path, layout):
    branch(parent, 4, tmp_path, layout, "--nproc=2").ok
    assert losses(tmp_path) == pytest.approx(losses(parent), abs=1e-5)


def test_a_branch_at_another_batch_skips_and_repeats_no_sample(tmp_path):
    """At a rate of 0, a step's loss is the mean of its samples' own, which a run with batches of one gives."""
    still = [
        "hybrid_layer_pattern=K-",
        "hidden_size=32",
        "lr=0",
        "micro_batch_size=1",
        "valid_data_path=builtin:pydoc",
        "train_on_held_out=true",
    ]
    train(tmp_path / "single", *still, "global_batch_size=1", "train_iters=28").ok
    train(tmp_path / "a", *still, "train_iters=3", "save_interval=1", "eval_iters=2").ok
    branch(tmp_path / "a", 2, tmp_path / "b", "global_batch_size=6", "train_iters=4", "--nproc=2").ok
    branch(tmp_path / "b", 4, tmp_path / "c", "global_batch_size=4", "train_iters=6").ok
    each, edges = losses(tmp_path / "single"), [0, 4, 8, 14, 20, 24, 28]
    expected = [sum(each[first:stop]) / (stop - first) for first, stop in itertools.pairwise(edges)]
    assert losses(tmp_path / "c") == pytest.approx(expected, abs=2e-6)
    assert column(tmp_path / "c", "tokens") == [32 * edge for edge in edges[1:]]
    assert [sample["sample"] for step in (2, 3, 5) for sample in samples(tmp_path / "c", step)] == [
        *range(4, 14),
        *range(20, 24),
    ]
    assert len({round(column(tmp_path / name, "val_loss")[-1], 5) for name in "abc"}) == 1


def test_a_schedule_in_tokens_keeps_its_curve_at_another_batch(tmp_path):
    train(tmp_path / "a", "hybrid_layer_pattern=-", "train_tokens=1536", "save_interval=4").ok
    branch(tmp_path / "a", 4, tmp_path / "b", "global_batch_size=8").ok
    rates = {record["tokens"]: record["lr"] for record in records(tmp_path / "a")}
    assert column(tmp_path / "b", "tokens")[-1] == 1536
    assert column(tmp_path / "b", "lr") == pytest.approx([rates[tokens] for tokens in column(tmp_path / "b", "tokens")])


@pytest.mark.parametrize("planned", ["seed=1", "lr_decay_iters=1000", "lr_wsd_decay_iters=3"])
def test_a_stable_run_is_cooled_down_from_any_saved_step(tmp_path, planned):
    stable = ["hybrid_layer_pattern=-", "lr=0.01", "lr_decay_style=WSD", "train_iters=1000", "exit_interval=4"]
    train(tmp_path / "a", *stable, planned).ok
    for _ in range(2):
        branch(tmp_path / "a", 4, tmp_path / "b", "train_iters=7", "lr_wsd_decay_iters=3", "exit_interval=5").ok
    assert column(tmp_path / "b", "lr") == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.007, 0.004, 0.001])
    assert (
        "decay still ends at step 1000"
        in branch(tmp_path / "a", 4, tmp_path / "c", "train_iters=7", "--dry-run").ok.err
    )


def test_a_branch_that_cannot_be_is_refused(parent, tmp_path):
    branch(parent, 3, tmp_path).refused("no checkpoint of step 3", "2, 4, 6, 8")
    branch(parent, 4, parent).refused("own folder")
    branch(parent, 8, tmp_path).refused("no step to do", "above 8")
    branch(parent, 4, tmp_path, "seed=1").refused("seed was 1234 and is 1", f"load={parent}@4")
    branch(parent, 4, tmp_path, "iterations_to_skip=[3]").refused("step 3", f"branch={parent}@2")
    assert not (tmp_path / "config.yaml").exists()


def test_skipped_steps_use_up_their_data_and_change_nothing(parent, tmp_path):
    result = branch(parent, 2, tmp_path / "b", "iterations_to_skip=[3,4,5,6]", "train_iters=7").ok
    assert "step 3 was skipped" in result.out
    assert column(tmp_path / "b", "skipped") == [None] * 2 + [True] * 4 + [None]
    assert column(tmp_path / "b", "tokens") == column(parent, "tokens")[:7]
    before, after = open_checkpoint(f"{parent}@2"), open_checkpoint(f"{tmp_path / 'b'}@6")
    assert all(torch.equal(before.read(name), after.read(name)) for name in before.specs)
    assert after.manifest.optimizer_steps == 2
    assert samples(tmp_path / "b", 7) == samples(parent, 7)


def test_a_finished_run_takes_no_second_rate_and_no_load_of_itself(copied):
    before = (copied / "config.yaml").read_text()
    train(copied, *PARENT, "lr=5e-4").refused("lr was 0.001 and is 0.0005", f"branch={copied}@6")
    train(copied, *PARENT, "train_iters=5").refused("train_iters was 8 and is 5", "branch=")
    (mine := copied.with_name("mine.yaml")).write_text(before.replace("global_batch_size: 4", "global_batch_size: 8"))
    cli("train", "--config", mine, f"run_dir={copied}").refused("global_batch_size was 4 and is 8")
    train(copied, *PARENT, "precision=bf16").refused("precision was fp32", "branch=")
    train(copied, *PARENT, f"load={copied}@4", "train_iters=9").refused(f"branch={copied}@4")
    shutil.copytree(copied, other := copied.with_name("other"))
    train(copied, *PARENT, f"load={other}", "train_iters=9").refused("did not begin with load=")
    done = train(copied, *PARENT, "log_interval=1", "micro_batch_size=1", "hardware=h100").ok
    assert "already done 8 steps" in done.out and "log_interval was 10 and is 1" in done.out
    assert (copied / "config.yaml").read_text() == before


def test_a_resume_names_its_changes_and_keeps_the_earlier_config(copied, tmp_path):
    before = (copied / "config.yaml").read_text()
    said = cli("train", "--config", copied, "lr=1e-4", "train_iters=10").ok.out
    assert all(
        words in said for words in ("lr was 0.001 and is 0.0001", "min_lr was 0.0001 and is 1e-05", "train_iters")
    )
    assert (copied / "earlier_configs/step_00000008.yaml").read_text() == before
    assert column(copied, "lr")[-2:] == [1e-5, 1e-5]
    cli("train", "--config", "quickstart", f"branch={copied}@6", f"run_dir={tmp_path / 'b'}", *SHORT).ok
    assert losses(tmp_path / "b") == losses(copied)[:8]


def test_an_edit_of_the_runs_own_config_is_a_change_like_any_other(copied):
    text = (file := copied / "config.yaml").read_text()
    file.write_text(text.replace("seed: 1234", "seed: 5"))
    cli("train", "--config", copied, "train_iters=9").refused("seed was 1234 and is 5")
    file.write_text(text.replace("clip_grad: 1.0", "clip_grad: 2.0"))
    assert "clip_grad was 1.0 and is 2.0" in cli("train", "--config", copied, "train_iters=9").ok.out
    assert "clip_grad: 1.0" in (copied / "earlier_configs/step_00000008.yaml").read_text()


def test_slurm_refuses_what_the_job_would(parent, tmp_path):
    words = ["slurm", "--gpus-per-node=1", "--config", parent]
    cli(*words, f"branch={parent}@2", "seed=5", f"run_dir={tmp_path}").refused("seed was 1234")
    cli(*words, f"load={parent}", "hidden_size=64", f"run_dir={tmp_path}").refused("does not fit")
    cli(*words, "lr=1e-4").refused("already done", "branch=")


def test_a_folder_that_is_named_after_settings_is_named_once(parent, tmp_path):
    for _ in range(2):
        train("mb${micro_batch_size}", *TINY, "micro_batch_size=auto", "train_iters=1", cwd=tmp_path).ok
    assert [path.name for path in tmp_path.iterdir()] == ["mbauto"]
    train("lr${lr}", f"branch={parent}@2", cwd=tmp_path).refused("comes from the earlier run")


def test_a_changed_default_applies_to_new_runs_only(copied):
    saved = yaml.safe_load((copied / "config.yaml").read_text())
    saved["optimizer"]["weight_decay"], saved["checkpoint"]["keep_last"] = 0.05, 7
    (copied / "config.yaml").write_text(yaml.safe_dump(saved, sort_keys=False))
    assert "keeps its weight_decay of 0.05, not 0.1" in train(copied, *PARENT, "train_iters=9").ok.out
    now = yaml.safe_load((copied / "config.yaml").read_text())
    assert (now["optimizer"]["weight_decay"], now["checkpoint"]["keep_last"]) == (0.05, 7)


def test_yarn_extends_the_length_that_the_loaded_run_trained_at(parent):
    words = [
        "train",
        "--config",
        "quickstart",
        f"load={parent}",
        "rope_type=yarn",
        "rotary_scaling_factor=4",
        "--dry-run",
    ]
    for extra, lengths in (([], (32, 128)), (["original_max_position_embeddings=16"], (16, 64))):
        model = yaml.safe_load(cli(*words, *extra).ok.out)["model"]
        assert (model["original_max_position_embeddings"], model["max_position_embeddings"]) == lengths


@pytest.mark.parametrize("name", ["hylo_llama_kda_1B", "hylo_llama_mamba_3B"])
def test_the_long_context_experiments_extend_the_run_that_they_load(parent, name, tmp_path):
    words = [f"load={parent}", f"run_dir={tmp_path}", "train_data_path=builtin:pydoc", "hardware=mi300x", "--dry-run"]
    config = yaml.safe_load(cli("train", "--config", f"{name}_BF16-128K-pretrain", *words).ok.out)
    model = config["model"]
    assert (model["hidden_size"], model["rope_type"], model["max_position_embeddings"]) == (32, "yarn", 32 * 16)
    assert config["training"]["seq_length"] == 131072


def test_an_average_is_the_mean_and_is_a_run(parent, tmp_path):
    steps, out = [f"{parent}@{step}" for step in (4, 6, 8)], tmp_path / "mean"
    cli("average", *steps, "--out", out).ok
    mean, parts = open_checkpoint(out), [open_checkpoint(step) for step in steps]
    for name in mean.specs:
        torch.testing.assert_close(mean.read(name), torch.stack([part.read(name) for part in parts]).mean(0))
    cli("eval", out, "--text", "The class").ok
    for words in ("from the weights of", "already done"):
        assert words in train(tmp_path / "on", f"load={out}", "train_iters=1").ok.out
    cli("average", *steps, "--out", out).refused("--overwrite")
    cli("average", *steps, "--out", parent, "--overwrite").refused("not an earlier result")
    train(tmp_path / "other", "hybrid_layer_pattern=-", "train_iters=1").ok
    cli("average", steps[0], tmp_path / "other", "--out", tmp_path / "x").refused("another model", "hidden_size")
    cli("train", "--config", out).refused("averaged weights", "load=")


def test_a_sweep_trains_each_run_resumes_and_ends_with_a_table(tmp_path):
    words = ["hybrid_layer_pattern=-", "train_iters=4", "-m"]
    assert train(tmp_path, *words, "lr=1e-3,3e-3", "exit_interval=2").ok.out.count("stopped") == 2
    result = train(tmp_path, *words, "lr=1e30,0.003,1e-3").refused("1 of 3 runs", code=1)
    train(tmp_path / "alone", *words[:2], "lr=3e-3").ok
    assert losses(tmp_path / "lr=0.003") == losses(tmp_path / "alone")
    assert re.search(rf"lr=0.003 +done +4 +{sum(losses(tmp_path / 'alone')) / 4:.4f}", result.out)
    assert re.search(r"lr=1e\+30 +failed", result.out)


def count_calls(log):
    def count(name):
        with log.open("a") as file:
            file.write(f"{name} ")

    plant("primus_hybrid.config.start._branch", lambda *args: True, lambda *args: count("find"))
    plant("primus_hybrid.config.resolve.check", lambda *args: True, lambda *args: count("resolve"))


def test_a_branch_finds_its_parent_and_resolves_its_config_once(parent, tmp_path):
    words = ["train", "--config", parent, f"branch={parent}@6", f"run_dir={tmp_path / 'b'}"]
    cli(*words, prepare=partial(count_calls, tmp_path / "calls")).ok
    assert sorted((tmp_path / "calls").read_text().split()) == ["find", "resolve"]
