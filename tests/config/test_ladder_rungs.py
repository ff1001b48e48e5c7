"""What an experiment's settings become on its rungs, and what a ladder refuses before it trains."""

import json
from pathlib import Path

import pytest
from support import messages_of

from primus_hybrid import load_config
from primus_hybrid.cli import main
from primus_hybrid.config import config_yaml
from primus_hybrid.errors import UserError
from primus_hybrid.launch.ladder import LadderRequest, prepare_ladder
from primus_hybrid.training.schedule import scheduled_rate

LARGE = ["train_data_path=web", "split=99,1", "hardware=mi300x"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ladder_of(*words, source="quickstart", widths=(32, 64, 96), lengths=None, rung=(), gpus=None):
    words = ["split=9,1", "train_iters=2000", *words] if source == "quickstart" else words
    return prepare_ladder(LadderRequest(source, words, None, widths, lengths, rung, gpus), lambda config: 1)


def configs(ladder):
    return [plan.config for plan in ladder.plans.values()]


def test_the_default_lengths_lie_around_the_experiments_own_and_auto_is_asked_for_each_width():
    ladder = ladder_of(*LARGE, source="kda_hybrid_1B_BF16-pretrain", widths=(512, 256, 384), gpus=8)
    own = ladder.record.experiment
    lengths = [rung.tokens / rung.parameters * own.parameters / own.tokens for rung in ladder.record.rungs]
    assert lengths == pytest.approx([0.5, 1, 2] * 3, rel=0.05)
    recipes = [(it.model.hidden_size, it.optimizer.lr, it.training.global_batch_size) for it in configs(ladder)]
    narrow, middle, wide = sorted(set(recipes))
    assert narrow[1] > middle[1] > wide[1] > ladder.experiment.optimizer.lr
    assert narrow[2] < wide[2] < ladder.experiment.training.global_batch_size
    assert {it.training.eval_samples for it in configs(ladder)} == {ladder.experiment.training.eval_samples}
    assert ladder.folder == Path("runs/kda_hybrid_1B_BF16-pretrain-muon-web-ladder")


@pytest.mark.parametrize(
    ("words", "share"),
    [
        ([], 0.2),
        (["lr_decay_style=WSD", "lr_wsd_decay_iters=200"], 0.1),
        (["lr_decay_style=WSD", "step_batch_size_schedule=0:4 100K:8", "train_iters=null", "train_tokens=4M"], 0.2),
    ],
)
def test_a_decay_leaves_its_stable_run_at_a_kept_step_and_ends_at_the_floor(words, share):
    ladder = ladder_of(*words)
    for width in ladder.widths:
        stable = ladder.plans[width.stable.name].config
        for decay in width.decays:
            config, (_, step) = ladder.plans[decay.name].config, decay.parent
            last = config.training.train_iters
            assert step in stable.checkpoint.keep_steps and step <= stable.training.train_iters
            assert all(scheduled_rate(config, n) == scheduled_rate(stable, n) for n in range(1, step + 1))
            assert scheduled_rate(config, step) == 3e-3 > scheduled_rate(config, step + 1)
            assert scheduled_rate(config, last) == pytest.approx(3e-4)
            assert config.tokens_after(step) / config.tokens_after(last) == pytest.approx(1 - share, abs=0.02)


def test_a_long_warm_up_is_cut_to_a_fifth_of_a_widths_shortest_rung():
    ladder = ladder_of("lr_warmup_iters=100", lengths=[1, 2, 4], widths=(32, 64, 120))
    for width, shortest in zip(ladder.widths, ladder.record.rungs[::3], strict=True):
        warmups = {ladder.plans[run.name].config.optimizer.lr_warmup_iters for run in width.runs}
        assert len(warmups) == 1 and warmups.pop() == pytest.approx(min(shortest.steps / 5, 100), abs=1)


def test_sizes_beside_the_experiments_width_are_scaled_too_and_the_base_of_mup_stays():
    ladder = ladder_of("width=256", "ffn_hidden_size=768", "use_mup=true", "mup_base_hidden_size=${hidden_size}")
    sizes = {(it.model.hidden_size, it.model.ffn_hidden_size, it.model.mup_base_hidden_size) for it in configs(ladder)}
    assert sizes == {(32, 96, 256), (64, 192, 256), (96, 288, 256)}


def test_a_saved_config_is_an_experiment_too():
    Path("mine.yaml").write_text(config_yaml(load_config("quickstart", ["split=9,1", "width=256", "lr=auto"])))
    narrow, *_, wide = configs(ladder_of("run_dir=ladder", source="mine.yaml"))
    assert (narrow.model.ffn_hidden_size, wide.model.ffn_hidden_size) == (128, 384)
    assert narrow.optimizer.lr > wide.optimizer.lr


def test_a_saved_configs_run_dir_is_left_to_its_own_run():
    ladder_of("run_dir=ladder").write()
    assert ladder_of(source="ladder/experiment.yaml").folder == Path("ladder/experiment-ladder")


def test_the_layout_is_the_experiments_alone_and_whatever_else_differs_is_said():
    words = ["tensor_model_parallel_size=4", "iterations_to_skip=[7]", "step_batch_size_schedule=0:4 1M:8"]
    said = " ".join(messages_of(ladder_of, *words, rung=["adam_beta2=0.99"], lengths=[1, 2, 4]))
    for part in ("tensor_model_parallel_size=4", "iterations_to_skip=[7]", "step_batch_size_schedule", "=WSD"):
        assert part in said
    assert "the rungs have adam_beta2=0.99" in said and "width 32 has only" in said
    ladder = ladder_of(*words, rung=["adam_beta2=0.99", "micro_batch_size=2"])
    assert (ladder.record.cost.gpus, ladder.experiment.optimizer.adam_beta2) == (4, 0.95)
    for config in configs(ladder):
        assert (config.parallel.tensor_model_parallel_size, config.training.iterations_to_skip) == (1, [])
        assert (config.optimizer.adam_beta2, config.training.micro_batch_size) == (0.99, 2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--widths 32 64 96", "needs validation data"),
        ("split=9,1 eval_iters=0 --widths 32 64 96", "eval_samples above 0"),
        ("split=9,1 --widths 32 64", "at least 3 widths"),
        ("split=9,1 --widths 32 64 64", "each once"),
        ("split=9,1 --widths 32 64 wide", "'wide' is not a whole number"),
        ("split=9,1 --widths 32 64 128", "only 128 wide"),
        ("split=9,1 --widths 32 64 96 --tokens-per-parameter 1 2", "at least 3 lengths"),
        ("split=9,1 --widths 32 64 96 --tokens-per-parameter 1 2 nan", "'nan' is not a number above 0"),
        ("split=9,1 --widths 32 64 96 --tokens-per-parameter 0.001 1 2", "too few"),
        ("split=9,1 --widths 32 64 96 load=runs/other", "load=null"),
        ("split=9,1 --widths 32 64 96 train_data_path=a=builtin:pydoc blend_schedule=1K:a=1", "blend_schedule=null"),
        ("split=9,1 --widths 32 64 96 --rung train_iters=5", "the ladder decides"),
        ("split=9,1 --widths 32 64 96 --rung seq_length=64", "share with the experiment"),
        ("split=9,1 --widths 32 64 96 --rung train_data_path=other", "validate on other text"),
        ("split=9,1 --widths 32 64 96 --rung tensor_model_parallel_size=2 --nproc 2", "width=32_stable: tensor_model"),
        ("split=9,1 --widths 32 64 96 --gpus 3", "The experiment itself, on --gpus 3"),
        ("split=9,1 --widths 32 64 96 --partition gpu", "--partition is for Slurm jobs"),
        ("split=9,1 --widths 32 64 96 --submit --nproc 2", "--gpus-per-node"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(tmp_path, capsys, words, said):
    assert main(["ladder", "--config", "quickstart", *words.split()]) == 2
    assert said in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_run_takes_the_devices_that_can_share_its_batch_and_the_last_override_wins(capsys):
    words = "split=9,1 lr=0.5 step_batch_size_schedule=0:8 --rung global_batch_size=6 --widths 32 64 96 lr=0.25"
    assert main(["ladder", "--config", "quickstart", *words.split(), "--nproc", "4", "--dry-run"]) == 0
    _, *rows, _, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert {(batch, lr, ranks) for *_, batch, lr, _, ranks, _ in rows} == {("6", "0.25", "3")}


def test_the_experiment_does_not_train_into_its_ladders_folder(capsys):
    ladder_of("run_dir=ladder").write()
    assert main(["train", "--config", "ladder/experiment.yaml", "run_dir=ladder"]) == 2
    assert "holds a ladder" in capsys.readouterr().err


def test_a_dry_run_lists_the_runs_and_gives_the_cost_that_plan_does(tmp_path, capsys):
    words = ["--config", "kda_hybrid_1B_BF16-pretrain", *LARGE, "--gpus", "8"]
    assert main(["plan", *words, "--json"]) == 0
    hours = json.loads(capsys.readouterr().out)["estimated_gpu_hours"]
    assert main(["ladder", *words, "--dry-run", "--nproc", "2", "--widths", "256", "384", "512", "run_dir=here"]) == 0
    _, *rows, total, experiment = capsys.readouterr().out.splitlines()
    assert len(rows) == 12 and f"estimated at {hours:.3g} GPU-hours on 8 x mi300x" in experiment
    assert float(total.split()[6]) == pytest.approx(sum(float(row.split()[-1]) for row in rows), rel=0.01)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["ladder.json", "experiment.yaml", "config.yaml"])
def test_a_file_of_the_users_is_not_replaced(name):
    Path(name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=r"another (folder|run_dir)|run_dir of its own"):
        ladder_of("run_dir=.")


def test_a_ladder_that_has_begun_takes_more_widths_and_no_other_recipe():
    ladder_of("run_dir=ladder", "lr=1e-3").write()
    ladder_of("run_dir=ladder", "adam_beta2=0.9").write()
    Path("ladder/width=32_stable/checkpoints").mkdir(parents=True)
    words = ["run_dir=ladder", "adam_beta2=0.9"]
    assert len(ladder_of(*words, "log_interval=1", widths=(32, 48, 64, 96)).record.rungs) == 12
    assert any("leaves out width=32_stable" in text for text in messages_of(ladder_of, *words, widths=(48, 64, 96)))
    with pytest.raises(UserError, match=r"adam_beta2 was 0\.9 and is 0\.95"):
        ladder_of("run_dir=ladder")
    with pytest.raises(UserError, match="--tokens-per-parameter was"):
        ladder_of(*words, lengths=[1, 2, 3])
    with pytest.raises(UserError, match="--rung lr was null"):
        ladder_of(*words, rung=["lr=1e-3"])
