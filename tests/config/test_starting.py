"""One way to start: whatever says a setting, and whichever command asks. The runs here are configs with empty steps."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from saved_configs import prepared, saved
from support import cli, notes_of

from primus_hybrid import UserError, load_config
from primus_hybrid.config import config_yaml
from primus_hybrid.config.compose import read_layers
from primus_hybrid.config.resolve import layers_of
from primus_hybrid.config.schema import BARE_NAMES
from primus_hybrid.config.sweep import combinations
from primus_hybrid.launch.prepare import prepare_config
from primus_hybrid.training.schedule import scheduled_rate

MAIN = "hylo_llama_kda_1B_BF16-pretrain"
STABLE = ["lr=0.01", "lr_decay_style=WSD", "train_iters=1000"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(make_layers):
    try:
        return prepare_config(make_layers()).values()
    except UserError as error:
        return str(error)


SETTINGS = {
    "lr": [1e-3, 0.01],
    "train_iters": [110, 1000, 2000],
    "train_tokens": [10**7],
    "lr_decay_style": ["WSD", "cosine"],
    "lr_wsd_decay_iters": [10, 200],
    "lr_decay_iters": [1000],
    "global_batch_size": [8, 16],
    "seed": [1234, 1],
    "exit_interval": [5],
    "tokenizer_model": ["bytes", "./other"],
    "optimizer": ["muon"],
}
STARTS = [{"run_dir": "new"}, {"run_dir": "a"}, {"run_dir": "b", "branch": "a@100"}, {"run_dir": "b", "load": "a"}]


@settings(derandomize=True, deadline=None, database=None, max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["quickstart", "a"]),
    st.sampled_from(STARTS),
    st.lists(st.sampled_from([(name, value) for name in SETTINGS for value in SETTINGS[name]]), max_size=4).map(dict),
)
def test_a_file_the_command_line_and_python_give_the_same_config(base, start, chosen):
    if not Path("a").exists():
        saved("a", *STABLE, "exit_interval=100")
    values = start | chosen
    Path("mine.yaml").write_text(yaml.safe_dump({"defaults": [base, "_self_"], **values}))

    def from_python():
        config = load_config(base)
        for name, value in values.items():
            setattr(getattr(config, BARE_NAMES[name].partition(".")[0]), name, value)
        return layers_of(config)

    typed = outcome(lambda: read_layers(base, [f"{name}={value}" for name, value in values.items()]))
    assert outcome(lambda: read_layers("mine.yaml")) == typed == outcome(from_python)


def test_a_files_model_counts_beside_load_as_the_command_lines_does():
    saved("a", "model=gdn_tiny")
    Path("mine.yaml").write_text("defaults: [quickstart, {model: kda_tiny}]\nload: a\n")
    for source, words in (("mine.yaml", []), ("quickstart", ["model=kda_tiny", "load=a"])):
        with pytest.raises(UserError, match="does not fit this model"):
            prepared(source, *words)
    assert prepared("quickstart", "load=a").model.preset == "gdn_tiny"


def test_what_decides_the_losses_stays_until_it_is_changed():
    first = saved("a", *STABLE, "model=gdn_tiny", "weight_decay=0", "log_interval=1", "exit_interval=100")
    resumed = prepared("quickstart", "run_dir=a")
    assert (resumed.optimizer, resumed.model, resumed.training.train_iters) == (first.optimizer, first.model, 1000)
    assert (resumed.logging.log_interval, resumed.training.exit_interval) == (10, None)
    assert "The run keeps its lr_decay_style of WSD, not cosine." in notes_of("quickstart", "run_dir=a")
    assert prepared("quickstart", "run_dir=a", "lr_decay_style=cosine").optimizer.lr_decay_style == "cosine"


def test_a_last_step_stays_until_it_is_cleared_or_the_budget_changes():
    saved("a", "train_tokens=2048000", "train_iters=150")
    resume = ["quickstart", "run_dir=a"]
    assert prepared(*resume, "train_tokens=2048000").training.train_iters == 150
    assert prepared(*resume, "train_iters=null").training.train_iters == 1000
    assert prepared(*resume, "train_tokens=4096000").training.train_iters == 2000


def test_another_experiment_or_model_is_not_taken_for_the_saved_one():
    saved("a", "mock_data=true", "train_iters=500", source="kda_1B_BF16-pretrain")
    assert prepared("kda_1B_FP8-pretrain", "run_dir=a").training.precision == "fp8"
    for source, *words in (["gdn_1B_BF16-pretrain"], ["kda_1B_BF16-pretrain", "model=gdn_1B"]):
        with pytest.raises(UserError, match="holds another run"):
            prepared(source, "run_dir=a", *words)


def test_a_branch_takes_neither_its_parents_stop_nor_its_values_once_it_has_its_own():
    saved("a", *STABLE, "exit_interval=100", "log_interval=3")
    branch = saved("b", "branch=a@100", "lr=0.002", source="a", step=101)
    assert (branch.training.exit_interval, branch.logging.log_interval) == (None, 3)
    assert prepared("a", "branch=a@100", "run_dir=b").optimizer.lr == 0.002


@pytest.mark.parametrize(
    ("parent", "words"),
    [
        (["train_iters=150"], ["lr_wsd_decay_iters=10"]),
        (["train_iters=150"], ["lr_wsd_decay_iters=10", "lr_decay_style=WSD"]),
        (STABLE, ["lr_wsd_decay_iters=50"]),
        (STABLE, ["lr_decay_style=WSD"]),
    ],
    ids=["no effect on a cosine", "back to the peak", "longer than the steps left", "a fifth of the whole run"],
)
def test_annealing_that_would_jump_is_refused_with_words_that_do_not(parent, words):
    rate = scheduled_rate(saved("a", *parent), 100)
    branch = ["a", "branch=a@100", "run_dir=b", "train_iters=110"]
    with pytest.raises(UserError, match="To decay from there") as refusal:
        prepared(*branch, *words)
    remedy = re.search(r"from there, give (.*?)\.( To keep|$)", str(refusal.value))[1].split()
    annealed = prepared(*branch, *remedy)
    rates = [scheduled_rate(annealed, step) for step in (100, 105, 110)]
    assert rates == pytest.approx([rate, 0.55 * rate, 0.1 * rate], rel=1e-3)


def test_a_decay_that_a_file_ends_after_the_branch_is_refused():
    Path("mine.yaml").write_text("extends: quickstart\nlr_decay_style: WSD\ntrain_iters: 1000\nlr_decay_iters: 1000\n")
    saved("a", source="mine.yaml")
    with pytest.raises(UserError, match="Give lr_decay_iters=110"):
        prepared("mine.yaml", "branch=a@100", "run_dir=b", "train_iters=110", "lr_wsd_decay_iters=10")


@pytest.mark.parametrize("words", [["optimizer=muon"], ["rope_type=yarn", "rotary_scaling_factor=4"]])
def test_a_saved_config_beside_load_resumes_with_what_the_run_took_from_the_loaded_one(words):
    saved("a")
    first = saved("b", "load=a", *words, source="a")
    resumed = prepared("a", "run_dir=b", "load=a", *words)
    assert (resumed.optimizer.clips_logits, resumed.checkpoint.loaded_context_length) == (False, 256)
    assert resumed.values() == first.values()


@pytest.mark.parametrize(("end", "length"), [(105, 5), (120, 20), (110, 50)])
def test_a_queued_branch_keeps_the_end_of_the_decay_that_was_stated(end, length):
    saved("a", *STABLE)
    words = ["branch=a@100", "run_dir=b", "train_iters=110", f"lr_wsd_decay_iters={length}", f"lr_decay_iters={end}"]
    Path("job.yaml").write_text(config_yaml(prepared("quickstart", *words)))
    assert prepared("job.yaml").optimizer.lr_decay_iters == end


def test_a_queued_resume_keeps_a_value_cleared():
    saved("a", "train_tokens=2048000", "train_iters=150", "lr=0.01", "min_lr=0")
    Path("job.yaml").write_text(config_yaml(prepared("quickstart", "run_dir=a", "train_iters=null", "min_lr=null")))
    job = prepared("job.yaml")
    assert (job.training.train_iters, job.optimizer.min_lr) == (1000, 0.001)


def test_a_cool_down_to_the_parents_last_step_is_refused_if_it_would_never_begin():
    saved("a", "lr=0.01", "lr_decay_style=WSD", "train_tokens=2048000", "train_iters=110")
    branch = ["quickstart", "branch=a@100", "run_dir=b", "train_iters=110", "lr_wsd_decay_iters=10"]
    with pytest.raises(UserError, match="Give lr_decay_iters=110"):
        prepared(*branch)
    cooled = prepared(*branch, "lr_decay_iters=110")
    assert [scheduled_rate(cooled, step) for step in (100, 105, 110)] == pytest.approx([0.01, 0.0055, 0.001])


def test_a_branch_without_optimizer_state_is_refused_unless_the_parents_load_said_so():
    saved("a")
    with pytest.raises(UserError, match="give load=a@100 in place of branch="):
        prepared("quickstart", "branch=a@100", "run_dir=c", "no_load_optim=true")
    saved("b", "load=a", "no_load_optim=true")
    assert prepared("quickstart", "branch=b@100", "run_dir=c").start.kind == "branch"


def test_a_kept_value_that_gives_the_same_samples_is_not_named():
    saved("a", "long_conversations=cut")
    assert "long_conversations" not in str(notes_of("quickstart", "run_dir=a"))


def test_a_resume_on_other_data_is_named_before_a_launch_reads_it():
    saved("a")
    warning = "a has another train_data_path. A launch is refused unless the content is the same."
    assert warning not in str(notes_of("quickstart", "run_dir=a"))
    assert warning in str(cli("train", "--dry-run", "--config", "a", "train_data_path=other.jsonl"))


@pytest.mark.parametrize("command", ["train", "train --dry-run", "plan", "validate", "tune", "slurm", "train -m"])
def test_every_command_refuses_what_a_launch_would(command):
    saved("a/lr=0.001" if "-m" in command else "a")
    words = [*command.split(), "--config", "quickstart", "lr=1e-3,2e-3" if "-m" in command else "lr=1e-3"]
    cli(*words, "run_dir=a", "seed=5").refused("seed was 1234 and is 5")
    cli(*words, "run_dir=b", "objective=Mine").refused("Mine is not one of ours")


def test_a_batch_that_only_synthetic_tokens_get_is_named():
    assert any("With train_data_path it is 32." in note for note in notes_of(MAIN, "hardware=mi300x"))
    for words in (["global_batch_size=64"], ["train_data_path=text.jsonl"]):
        assert "overlay" not in " ".join(notes_of(MAIN, "hardware=mi300x", *words))


def test_a_warm_up_that_a_larger_batch_has_shrunk_is_named():
    words = [MAIN, "train_data_path=text.jsonl"]
    larger = [*words, "train_tokens=300B", "global_batch_size=512"]
    assert "The warm-up is only 13 of 71,526 steps" in " ".join(notes_of(*larger))
    assert "warm-up" not in " ".join(notes_of(*words) + notes_of(*larger, "lr_warmup_iters=13"))


def test_the_runs_of_a_sweep_validate_on_the_same_samples():
    def samples(*words):
        runs = combinations("quickstart", ["run_dir=sweep", "eval_iters=2", *words])
        return [prepare_config(run.layers).training.eval_samples for run in runs]

    assert samples("global_batch_size=4,8") == [8, 8]
    saved("sweep/global_batch_size=8", "global_batch_size=8", "eval_iters=2", "eval_samples=8")
    assert samples("global_batch_size=16,8") == [8, 8]
