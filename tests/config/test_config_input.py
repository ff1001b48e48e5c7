"""Overrides, patterns and files as people write them."""

import dataclasses

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli

from primus_hybrid import UserError, load_config
from primus_hybrid.config import config_yaml
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.pattern import Pattern
from primus_hybrid.config.schema import BARE_NAMES, SETTINGS
from primus_hybrid.config.values import setting_name, setting_value
from primus_hybrid.planning.layout import staged_pattern
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.schedule import learning_rate

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
CLEAN = "defaults:\n  - quickstart\n  - model: gdn_tiny\noptimizer:\n  lr: 1e-3\ncheckpoint:\n  run_dir: läufe/实验 1\n"


@pytest.mark.parametrize(
    "words",
    [
        ["lr=3e-4"],
        ["optimizer.lr=3e-4"],
        ["--lr", "3e-4"],
        ["--lr=3e-4"],
        ["++lr=0.0003"],
        ["--optimizer.lr", "'3e-4'"],
    ],
)
def test_every_spelling_of_an_override(words):
    assert load_config("quickstart", words).optimizer.lr == 3e-4


def test_flags_patterns_lists_and_nulls():
    words = "--train-iters 20 --hybrid-layer-pattern --K|+- --eod_mask_loss --train_data_path 0.3 a 0.7 b ~keep_last"
    config = load_config("quickstart", [*words.split(), "train_tokens=1.5B", "keep_steps=[5,10]", "rope_type=none"])
    assert (config.training.train_iters, config.training.train_tokens) == (20, 1_500_000_000)
    assert (config.model.hybrid_layer_pattern, config.model.rope_type) == ("--K|+-", "none")
    assert (config.data.eod_mask_loss, config.data.train_data_path) == (True, ["0.3", "a", "0.7", "b"])
    assert (config.checkpoint.keep_last, config.checkpoint.keep_steps) == (None, [5, 10])


def test_every_setting_may_be_given_bare():
    assert len(BARE_NAMES) == len(SETTINGS)


@pytest.mark.parametrize("typo", ["train_itres=5", "+train_itres=5", "--train-itres=5", "training.train_itres=5"])
def test_a_misspelt_override_is_refused_with_the_nearest_name(typo):
    cli("train", "--config", "quickstart", typo).refused("train_itres", "train_iters?")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=kda_1b_"], "Did you mean kda_1B"),
        (["hardware=mi300"], "Did you mean mi300x"),
        (["split=99,1,0", "valid_data_path=held"], "Give one of them"),
        (["split=0,1"], "first is above 0"),
        (["num_layers=4"], "hybrid_layer_pattern"),
        (["moe_token_dispatcher_type=flex"], "a key of Megatron's"),
        (["qqq=1"], "presets --keys"),
        (["lr=1e-3,3e-3"], "add -m"),
        (["optimizer.seed=1"], "training.seed"),
        (["lr=fast"], "must be a number"),
        (["lr=nan"], "must be a number"),
        (["train_iters=2.5"], "whole number"),
        (["train_iters=0"], "at least 1"),
        (["precision=fp16"], "fp32, bf16, fp8"),
        (["micro_batch_size=big"], "or auto"),
        (["hybrid_layer_pattern=K-x"], "'x'"),
        (["linear_num_value_heads=6"], "multiple of linear_num_key_heads"),
        (["min_lr=1"], "above lr"),
        (["expert_model_parallel_size=2"], "no E layers"),
        (["recompute_granularity=selective"], "go together"),
        (["recompute_modules=[mlp]"], "go together"),
        (["recompute_granularity=selective", "recompute_modules=[mlp,gdn]"], "this model has kda, mla, mlp"),
        (["recompute_first_layers=2"], "needs recompute_granularity"),
        (["model=ling_tiny", "moe_swiglu_limits=1,2"], "one for each of 3"),
        (["rotary_scaling_factor=4"], "rope_type=yarn"),
        (["train_iters"], "not an override"),
        (["load=nowhere"], "no run with a checkpoint"),
    ],
)
def test_a_mistake_names_its_remedy(words, message):
    with pytest.raises(UserError, match=message):
        load_config("quickstart", words)


def test_transformer_engine_is_refused_where_there_is_none():
    cli("train", "--config", "quickstart", "transformer_impl=transformer_engine").refused("Transformer Engine")


def test_one_override_is_enough():
    assert load_config("kda_1B_BF16-pretrain", ["train_data_path=x", "train_iters=5"]).optimizer.lr_warmup_iters == 200
    assert load_config("quickstart", ["model=ling_tiny", "tensor_model_parallel_size=2"]).parallel.sequence_parallel
    assert load_config("quickstart", ["model=kda_1B"]).model.vocab_size == 257
    assert load_config("quickstart", ["model=kda_1B", "mock_data=true"]).model.vocab_size == 128256
    assert load_config("quickstart", ["lr=1e-5"]).optimizer.min_lr == 1e-6


def test_a_dry_run_prints_a_config_that_means_the_same(tmp_path):
    printed = cli("train", "--config", "ling_3_flash_BF16-pretrain.yaml", "hardware=mi355x", "--dry-run").ok
    assert "synthetic" in printed.err
    (tmp_path / "again.yaml").write_text(printed.out)
    assert cli("train", "--config", tmp_path / "again.yaml", "--dry-run").ok.out == printed.out
    assert yaml.safe_load(printed.out)["hardware"]["memory_gib"] == 288
    other = load_config(tmp_path / "again.yaml", ["model=kimi_linear_48B", "hardware=h100"])
    assert (other.model.hidden_size, other.hardware.memory_gib) == (2304, 79)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "  \n\n").encode(),
        ("---\n" + CLEAN.strip()).encode(),
        "extends: quickstart.yaml\nmodel: gdn_tiny\nlr: '0.001'\nrun_dir: läufe/实验 1".encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "no final newline", "bare keys"],
)
def test_a_file_as_people_save_it(tmp_path, content):
    (tmp_path / "clean.yaml").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "my file.yml").write_bytes(content)
    config = load_config(tmp_path / "my file.yml")
    assert config == load_config(tmp_path / "clean.yaml")
    assert (config.optimizer.lr, config.model.preset, config.checkpoint.run_dir) == (1e-3, "gdn_tiny", "läufe/实验 1")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(14))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"optimizer:\n  l_r: 1\n", "unknown key 'optimizer.l_r'. Did you mean optimizer.lr"),
        (b"optimiser:\n  lr: 1\n", "Did you mean optimizer"),
        (b"optimizer:\n  lr: 1\n  lr: 2\n", "line 3: lr is given twice"),
        (b"optimizer:\n\tlr: 1\n", "line 2"),
        (b"training: 5\n", "is a section"),
        (b"run_dir: caf\xe9\n", "UTF-8"),
        (b"", "no settings"),
        (b"extends: bad.yaml\n", "cycle"),
        (b"defaults: [nothing]\n", "no config file"),
        (b"a: &a [*a]\n", "refers to itself"),
        (BOMB.encode(), "limit"),
        (MERGE_BOMB.encode(), "limit"),
        (b"a: " + b"[" * 40 + b"]" * 40, "limit of 32 levels"),
        (b"a: " + b"[" * 5000, "limit|nesting"),
        (b"#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "bad.yaml")


def test_a_flood_of_parents_is_refused(tmp_path):
    for level in range(30):
        (tmp_path / f"{level}.yaml").write_text(f"extends: [{level + 1}.yaml, {level + 1}.yaml]")
    (tmp_path / "30.yaml").write_text("lr: 1")
    with pytest.raises(UserError, match="more than 64 files"):
        load_config(tmp_path / "0.yaml")


def test_a_value_may_take_a_variable_and_is_otherwise_text(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    (tmp_path / "mine.yaml").write_text("extends: quickstart\nrun_dir: ${oc.env:SCRATCH}/run\n")
    assert load_config(tmp_path / "mine.yaml").checkpoint.run_dir == "/scratch/me/run"
    for text in ("a ${b} c", "???", "${", "$(x)", "007"):
        assert load_config("quickstart", [f"wandb_exp_name={text}"]).logging.wandb_exp_name == text


@seeded
@given(
    st.sampled_from(sorted(SETTINGS)),
    st.text(max_size=12) | st.from_regex(r"[-+\[]?\d*[.,e]?\d*[BK\]]?", fullmatch=True),
)
def test_any_override_is_taken_or_refused_clearly(name, text):
    try:
        config = load_config("quickstart", [f"{name}={text}"])
    except UserError:
        return
    assert yaml.safe_load(config_yaml(config))["model"] == dataclasses.asdict(config.model)


@seeded
@given(st.integers(1, 2**40), st.sampled_from(["{}={}", "+{}={}", "--{}={}", "--{} {}"]), st.booleans())
def test_a_number_survives_every_form(number, form, dotted):
    name = "training.train_iters" if dotted else "train-iters"
    ((written, text),) = split_overrides(form.format(name, number).split())
    assert setting_value(setting_name(written, ""), text, "") == number


@seeded
@given(st.text("KGM+*-E|/x", max_size=12))
def test_a_pattern_is_refused_or_kept_whole(text):
    try:
        pattern = Pattern.parse(text)
    except UserError:
        return
    assert str(pattern) == text
    assert pattern.symbols == text.replace("|", "").replace("/", "")


@seeded
@given(st.text("KGM+-", min_size=4, max_size=9), st.integers(2, 4))
def test_no_other_cut_has_a_cheaper_dearest_stage(trunk, stages):
    import itertools

    config = load_config("quickstart", [f"hybrid_layer_pattern={trunk}", f"pipeline_model_parallel_size={stages}"])
    shape = ModelShape.from_model(config.model)
    costs = [layer.flops(256) for layer in shape.layers]
    costs[-1] += shape.head_flops(256)

    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

    chosen = staged_pattern(config).stages
    assert ("".join(chosen), len(chosen), all(chosen)) == (trunk, stages, True)
    best = min(map(dearest, itertools.combinations(range(1, len(trunk)), stages - 1)))
    assert dearest(list(itertools.accumulate(map(len, chosen)))[:-1]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("style", "rates"),
    [("cosine", [0.5, 1, 0.55, 0.1, 0.1]), ("WSD", [0.5, 1, 1, 0.1, 0.1]), ("constant", [0.5, 1, 1, 1, 1])],
)
def test_schedules(style, rates):
    optimizer = load_config(
        "quickstart", ["lr=1", "lr_warmup_iters=10", "train_iters=110", f"lr_decay_style={style}"]
    ).optimizer
    assert [learning_rate(optimizer, step) for step in (5, 10, 60, 110, 500)] == pytest.approx(rates)
    if style == "WSD":
        assert [learning_rate(optimizer, step) for step in (88, 99)] == pytest.approx([1, 0.55])
