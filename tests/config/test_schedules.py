"""Schedules by tokens and `auto` values, as far as the config and the planner decide them."""

import json
from functools import partial
from itertools import pairwise

import pytest
import saved_configs
from saved_configs import prepared
from support import cli, notes_of

from primus_hybrid import UserError, load_config
from primus_hybrid.config import config_yaml, step_law
from primus_hybrid.config.compose import read_layers
from primus_hybrid.config.resolve import finish
from primus_hybrid.config.sweep import combinations
from primus_hybrid.launch.prepare import AssumedMachine, prepare_run
from primus_hybrid.training.schedule import scheduled_rate
from primus_hybrid.training.watchdog import Watchdog

GROWING = ["seq_length=100", "step_batch_size_schedule=0:4 40K:8 120K:16", "train_tokens=280K"]
"""A hundred steps of each batch."""
TWO_SOURCES = "train_data_path=[1,a=builtin:pydoc,0,b=builtin:pydoc]"
AUTO = ["lr=auto", "weight_decay=auto", "global_batch_size=auto", "train_tokens=10M"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


saved = partial(saved_configs.saved, step=150)


def rates(config, steps):
    return [scheduled_rate(config, step) for step in steps]


@pytest.mark.parametrize("text", ["0:8", "0:4 1K:8 2.5k:12", "3K:2,0:6, 1234:10", "0:8 100:4 200:16 1e3:16 0.002M:2"])
def test_each_steps_batch_is_megatrons(text):
    from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

    theirs = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, text, seq_length=32)
    config = load_config("quickstart", ["seq_length=32", f"step_batch_size_schedule={text}"])
    consumed = 0
    for step in range(1, 40):
        theirs.update(consumed, consistency_check=True)
        consumed += theirs.get_current_global_batch_size()
        assert config.tokens_after(step) == 32 * consumed
    assert config.training.global_batch_size == theirs.global_batch_size


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("step_batch_size_schedule=1K:8", "needs the first batch, at 0"),
        ("step_batch_size_schedule=0:8 1K:0", "'1K:0' where TOKENS:BATCH"),
        ("step_batch_size_schedule=0:8 -1K:4", "'-1K:4' where TOKENS:BATCH"),
        ("step_batch_size_schedule=0:8 100:4", "two entries at 0 tokens"),
        ("step_batch_size_schedule=", "is empty"),
        ("blend_schedule=a=1", "'a=1' where TOKENS:NAME=WEIGHT"),
        ("blend_schedule=1K:a=-1", "weights of 0 or more"),
        ("blend_schedule=1K:a=0", "no data from 1,000 tokens on"),
        ("blend_schedule=1K:a=1,a=2", "names a twice"),
        ("blend_schedule=1K:c=1", "names c, but the sources of train_data_path are a, b"),
        ("global_batch_size=auto", "Give train_tokens"),
        ("lr=fast", "a number or auto"),
    ],
)
def test_a_mistake_is_refused(word, message):
    with pytest.raises(UserError, match=message):
        load_config("quickstart", [TWO_SOURCES, word])


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ([*GROWING, "global_batch_size=8"], "global_batch_size=8 is not read"),
        ([*GROWING, "train_tokens=100K"], "at 120,000 tokens lies after"),
        (["step_batch_size_schedule=0:8 300:4 600:16"], "at 256 tokens gets no step"),
        ([TWO_SOURCES, "blend_schedule=0:b=1"], "train_data_path's weights are not read"),
        (["mock_data=true", "blend_schedule=1K:b=1"], "blend_schedule is not read"),
        (["lr_wsd_decay_tokens=1K"], "nothing reads lr_wsd_decay_tokens"),
        (["lr_decay_style=WSD", "lr_wsd_decay_tokens=1K", "lr_wsd_decay_iters=3"], "lr_wsd_decay_tokens is not read"),
        (AUTO, "outside the 60M to 1.1B parameters and 2B to 100B tokens"),
        ([*AUTO, "global_batch_size=256"], "for a global batch of about 16, and the run's is 256"),
    ],
)
def test_what_is_not_used_as_given_gets_a_note(words, note):
    assert any(note in text for text in notes_of("quickstart", *words))


@pytest.mark.parametrize("length", ["train_tokens=280K", "train_iters=300"])
def test_the_warm_up_and_the_decay_are_straight_lines_over_the_tokens(length):
    words = ["lr=1", "min_lr=0", "lr_warmup_tokens=80K", "lr_decay_style=WSD", "lr_wsd_decay_tokens=180K"]
    config = load_config("quickstart", [*GROWING[:2], length, *words])
    assert config.training.train_iters == 300
    by_tokens = {config.tokens_after(step): scheduled_rate(config, step) for step in range(1, 301)}
    expected = {20_000: 0.25, 60_000: 0.75, 80_000: 1, 100_000: 1, 136_000: 0.8, 244_800: 35.2 / 180, 280_000: 0}
    assert {tokens: by_tokens[tokens] for tokens in expected} == pytest.approx(expected)


def test_a_resume_keeps_the_schedules_and_the_curve_and_refuses_others():
    first = saved("run", *GROWING, TWO_SOURCES, "blend_schedule=200K:a=1,b=1")
    longer = prepared("quickstart", "run_dir=run", "train_tokens=440K")
    assert (longer.training.train_iters, longer.blend_changes) == (400, first.blend_changes)
    assert rates(longer, range(1, 301)) == rates(first, range(1, 301))
    first.run.config_file.write_text(config_yaml(longer))
    assert rates(prepared("run"), range(1, 301)) == rates(first, range(1, 301))
    for word in ("step_batch_size_schedule=0:4 80K:16", "global_batch_size=16", "blend_schedule=null"):
        with pytest.raises(UserError, match=r"_schedule was .*\n.*branch="):
            prepared("run", word)


@pytest.mark.parametrize(
    ("words", "batches", "last_step"),
    [
        ([], [4, 8, 8, 16], 300),
        (["global_batch_size=16"], [4, 8, 16, 16], 275),
        (["step_batch_size_schedule=0:32 10K:4 120K:40"], [4, 8, 4, 40], 290),
    ],
)
def test_a_branch_keeps_the_past_and_the_budget(words, batches, last_step):
    saved("run", *GROWING)
    branch = prepared("run", "branch=run@150", "run_dir=branch", *words)
    assert [branch.timeline.batch_of(step) for step in (100, 150, 151, 251)] == batches
    assert (branch.training.train_iters, branch.optimizer.lr_decay_iters) == (last_step, last_step)


def test_a_branch_anneals_by_tokens_and_another_blend_drops_the_schedule():
    saved("run", *GROWING, TWO_SOURCES, "blend_schedule=200K:a=1,b=1", "lr_decay_style=WSD", "min_lr=0")
    start = ["run", "branch=run@150", "run_dir=branch"]
    for length in ("train_tokens=96K", "train_iters=170"):
        branch = prepared(*start, length, "lr_wsd_decay_tokens=16K")
        assert rates(branch, (150, 160, 170)) == pytest.approx([3e-3, 1.5e-3, 0])
        with pytest.raises(UserError, match="would jump"):
            prepared(*start, length, "lr_wsd_decay_tokens=50K")
    assert prepared(*start).blend_changes
    assert not prepared(*start, "train_data_path=builtin:pydoc").blend_changes


@pytest.mark.parametrize("batch", [4, 32])
def test_another_batch_must_not_move_a_decay_in_tokens_that_has_begun(batch):
    saved("run", *GROWING[:2], "train_iters=300", "lr_decay_style=WSD", "lr_wsd_decay_tokens=240K")
    words = ["run", "branch=run@150", "run_dir=branch", f"global_batch_size={batch}"]
    with pytest.raises(UserError, match="would jump"):
        prepared(*words)
    prepared(*words, "lr_decay_iters=300")


def test_a_sweep_keeps_the_weights_of_one_entry_together():
    runs = combinations("quickstart", [TWO_SOURCES, "blend_schedule=1K:a=1,b=2,2K:a=1,b=2"])
    assert [run.layers.user["data.blend_schedule"] for run in runs] == ["1K:a=1,b=2", "2K:a=1,b=2"]


def test_the_layout_must_divide_the_batches_that_are_still_to_come():
    def plan(ranks, *words):
        layers = read_layers("quickstart", ["run_dir=run", "micro_batch_size=auto", *GROWING, *words])
        return prepare_run(layers, AssumedMachine(lambda _: ranks))

    assert plan(1, "step_batch_size_schedule=0:8 40K:12").micro_batch_size == 4
    with pytest.raises(UserError, match=r"The batch of 4 in step_batch_size_schedule is no multiple .* 8 data-par"):
        plan(8)
    saved("run", *GROWING)
    assert plan(8).micro_batch_size == 1


def test_plan_adds_up_the_stages_and_shows_the_rule():
    def plan(*words):
        machine = ["hardware=mi300x", "--gpus", 16, "micro_batch_size=2", "--json"]
        return json.loads(cli("plan", "--config", "kda_300M_BF16-pretrain", *machine, *words).ok.out)

    half = 2**32
    growing = plan(f"step_batch_size_schedule=0:32 {half}:512", f"train_tokens={2 * half}")
    small, large = (plan(f"global_batch_size={batch}", f"train_tokens={half}") for batch in (32, 512))
    assert growing["steps"] == small["steps"] + large["steps"]
    assert growing["batches"][1] == {"first_step": small["steps"] + 1, "global_batch_size": 512}
    assert growing["estimated_seconds"] == pytest.approx(small["estimated_seconds"] + large["estimated_seconds"])
    assert (growing["lr"], growing["rule"]["global_batch_size"], growing["rule"]["in_range"]) == (2e-4, 128, True)


def test_a_step_with_a_larger_batch_gets_longer_before_it_counts_as_hung(monkeypatch):
    class Limits(list):
        def expect(self, doing, seconds):
            self.append(seconds)

    clock = iter(range(0, 1000, 20))
    monkeypatch.setattr("primus_hybrid.training.watchdog.time.monotonic", lambda: next(clock))
    watchdog = Watchdog(load_config("quickstart").parallel, limits := Limits())
    for step, tokens in enumerate([10, 10, 10, 80], 1):
        watchdog.begin_step(step, tokens)
        watchdog.end_step()
    assert limits[3] == 8 * limits[2]


def test_the_rule_counts_parameters_as_its_authors_do():
    """A dense model from their published data, and a mixture of experts, whose N there is the total."""
    dense = ["hybrid_layer_pattern=(*-)*7", "hidden_size=960", "ffn_hidden_size=9368", "num_attention_heads=15"]
    assert step_law.counted_parameters(load_config("quickstart", dense).model) == 214_663_680
    sparse = ["hybrid_layer_pattern=*-(*E)*15", "hidden_size=1408", "ffn_hidden_size=3904", "num_attention_heads=11"]
    sparse += ["num_experts=88", "moe_ffn_hidden_size=352", "moe_shared_expert_intermediate_size=704"]
    assert step_law.counted_parameters(load_config("quickstart", sparse).model) == pytest.approx(2_150_612_992, 1e-3)


def test_auto_is_decided_once_and_asked_again_for_a_new_run():
    def recipe(config):
        return config.optimizer.lr, config.optimizer.weight_decay, config.training.global_batch_size

    first = saved("run", *AUTO)
    assert first.optimizer.min_lr == pytest.approx(first.optimizer.lr / 10)
    more = "train_tokens=1B"
    for source, *words in (
        ["quickstart", "run_dir=run", *AUTO],
        ["quickstart", "run_dir=run"],
        ["run"],
        ["run", "branch=run@150", "run_dir=branch"],
    ):
        assert recipe(prepared(source, *words, more)) == recipe(first)
    program = load_config("quickstart", [more])
    program.optimizer.lr = program.optimizer.weight_decay = program.training.global_batch_size = "auto"
    assert recipe(prepared("run", "run_dir=new", more)) == recipe(finish(program)) != recipe(first)
    saved("stated", "lr=1e-4", "train_tokens=10M")
    assert prepared("stated", "lr=auto").optimizer.lr == first.optimizer.lr


def test_only_our_own_experiments_take_the_rule():
    ours = [load_config(f"kda_hybrid_{size}_BF16-pretrain") for size in ("370M", "1B", "3B", "7B")]
    assert {(config.optimizer.optimizer, config.training.global_batch_size) for config in ours} == {("muon", 32)}
    assert all(small.optimizer.lr > large.optimizer.lr for small, large in pairwise(ours))
    assert load_config("kda_1B_BF16-pretrain").optimizer.lr == 2e-4
    # A third party's worked example of the law, for 151M parameters and 9.87B tokens.
    assert step_law.learning_rate(151_000_000, 9_870_000_000) == pytest.approx(3.09e-3, rel=0.005)
