"""`plan`, `tune`, the overlays, and what is refused before launch."""

import json

import pytest
from support import cli, records

from primus_hybrid import UserError, load_config
from primus_hybrid.bench import tune as tuning
from primus_hybrid.config import catalog
from primus_hybrid.config.compose import read_layers
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.launch.dry_run import dry_run
from primus_hybrid.planning.layout import check_layout
from primus_hybrid.planning.machine import Budget, profile_budget
from primus_hybrid.planning.plan import make_plan

HYLO = "hylo_llama_kda_1B_BF16-pretrain.yaml"
PRIMUS_BATCHES = {
    "kda_1B": 448,
    "gdn_1B": 448,
    "hylo_llama_gdn_1B": 112,
    "hylo_llama_kda_1B": 64,
    "hylo_llama_mamba_1B": 104,
    "hylo_llama_mamba_3B": 48,
    "hylo_llama_mamba_8B": 16,
    "mamba_370M": 416,
}


def plan(config, *words):
    return json.loads(cli("plan", "--config", config, *words, "--json").ok.out)


def planned(config, gpus):
    return make_plan(config, gpus, profile_budget(config), gpu=True)


@pytest.mark.parametrize("path", catalog.overlay_paths(), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_overlay_adds_up_fits_and_states_todays_plan(path):
    config = load_config(path)
    assert config.hardware.profile == path.parent.name.lower()
    assert config.training.global_batch_size % (8 * config.training.micro_batch_size) == 0
    result = planned(config, config.annotation.gpus)
    assert result.fits
    if config.annotation.source != "measured":
        assert config.annotation.peak_gib == round(result.memory.total / GIB, 1), "run tools/write_overlays"


def test_the_experiments_have_three_overlays_and_primus_keeps_its_batches():
    without = ("quickstart", "ablation", "kimi", "ling", "128K", "upcycle")
    names = [name for name in catalog.experiment_names() if not any(word in name for word in without)]
    found = {(path.parent.name, path.stem) for path in catalog.overlay_paths()}
    assert found == {(gpu, name) for gpu in ("MI300X", "MI325X", "MI355X") for name in names}
    for model, batch in PRIMUS_BATCHES.items():
        assert load_config(f"MI300X/{model}_BF16-pretrain.yaml").training.global_batch_size == batch


def test_the_gpu_never_changes_the_maths_of_a_run_on_real_data():
    def batches(name, *overrides):
        result = planned(load_config(name, overrides), 8)
        return result.micro_batch_size, result.config.training.global_batch_size

    name = "kda_1B_BF16-pretrain.yaml"
    assert batches(name, "hardware=mi300x") == (56, 448)
    assert batches(name, "hardware=mi300x", "train_data_path=x") == (8, 64)
    assert batches(f"MI300X/{name}", "train_data_path=x") == (56, 448)
    assert batches(name, "hardware=h100") == (8, 64)
    assert batches(name, "hardware=h100", "global_batch_size=1024") == (16, 1024)


@pytest.mark.parametrize(
    ("name", "ranks", "mode"),
    [("mamba_3B", 8, "headwise"), ("mamba_3B", 4 * 8, "chunkwise"), ("kda_1B", 16, "chunkwise")],
    ids=["inside a node", "beyond the heads", "across nodes"],
)
def test_the_planner_chooses_how_recurrent_layers_share_a_long_context(name, ranks, mode):
    words = [f"hylo_llama_{name}_BF16-128K-pretrain", "hardware=mi300x", f"context_parallel_size={ranks}"]
    found = plan(*words, "--gpus", ranks)
    assert (found["fits"], found["linear_cp_mode"]) == (True, mode)


def test_a_dry_run_shows_the_micro_batch_that_was_chosen():
    printed = cli("train", "--config", "kda_1B_BF16-pretrain.yaml", "hardware=mi300x", "--dry-run").ok
    assert "  micro_batch_size: 56\n" in printed.out
    assert "on 8 x mi300x" in printed.err


def test_plan_takes_the_vocabulary_of_prepared_data(tmp_path):
    (tmp_path / "text.txt").write_text("a few words")
    cli("prepare", tmp_path / "text.txt", "--out", tmp_path / "words", "--tokenizer", "bytes").ok
    assert plan(HYLO, f"train_data_path={tmp_path / 'words'}")["parameters"] == 1_431_824_000 - (128256 - 257) * 2048
    assert "assumes a vocabulary of 128256" in cli("plan", "--config", HYLO, "train_data_path=later.jsonl").ok.err


def test_plan_answers_for_a_machine_that_is_not_here():
    answer = plan(HYLO, "hardware=mi300x", "--gpus", 8)
    assert (answer["parameters"], answer["fits"], answer["tokens"]) == (1_431_824_000, True, 10**10)
    assert sum(answer["memory"].values()) == answer["memory_bytes"]
    assert answer["memory"]["weights"] == pytest.approx(2 * answer["parameters"], rel=1e-3)
    assert answer["memory"]["optimizer"] == pytest.approx(12 * answer["parameters"] / 8, rel=1e-3)
    largest = answer["max_micro_batch_size"]
    for size in (largest, largest + 1):
        batch = [f"micro_batch_size={size}", f"global_batch_size={8 * size}"]
        assert plan(HYLO, "hardware=mi300x", "--gpus", 8, *batch)["fits"] == (size == largest)
    assert not plan(HYLO, "hardware=mi300x", "memory_budget_gib=20")["fits"]
    assert "assuming 30% of 1307 TFLOP/s" in cli("plan", "--config", HYLO, "hardware=mi300x", "assumed_mfu=0.3").ok.out


def test_a_micro_batch_never_reaches_32_bit_offsets():
    config = load_config(HYLO, ["hardware=mi355x", "recompute_granularity=full", "memory_budget_gib=10000"])
    assert planned(config, 8).max_micro_batch_size == 2**31 // (8480 * 8192)
    # Passing the state doubles the scan's states to 16,384 a token. 32 rows are just too many.
    config.parallel.context_parallel_size, config.parallel.linear_cp_mode = 2, "chunkwise"
    assert planned(config, 8).max_micro_batch_size == 31


def test_fp8_has_its_own_time_and_memory_and_says_how():
    bf16, fp8 = (plan(HYLO, "hardware=h100", "micro_batch_size=2", f"precision={name}") for name in ("bf16", "fp8"))
    assert 1.05 < bf16["estimated_seconds"] / fp8["estimated_seconds"] < 1.25
    engine = plan(HYLO, "hardware=h100", "micro_batch_size=2", "precision=fp8", "transformer_impl=transformer_engine")
    assert engine["memory"]["weights"] > fp8["memory"]["weights"] == bf16["memory"]["weights"]
    assert fp8["memory"]["activations"] < bf16["memory"]["activations"]
    assert "FP8 shortens" in fp8["assumption"] and "FP8" not in bf16["assumption"]
    assert "FP8 is given bf16's time" in plan(HYLO, "hardware=strix_halo", "precision=fp8")["assumption"]


def test_an_automatic_micro_batch_suits_fp8():
    words = ["hardware=h100", "precision=fp8", "seq_length=72", "global_batch_size=6", "micro_batch_size=auto"]
    assert planned(load_config("quickstart", [*words, "max_micro_batch_size=3"]), 1).micro_batch_size == 2


def test_search_ranks_layouts_that_really_fit():
    ling = ["ling_3_flash_BF16-pretrain.yaml", "hardware=mi355x"]
    layouts = plan(*ling, "--gpus", 64, "--search")["layouts"]
    times = [layout["estimated_seconds"] for layout in layouts]
    assert (len(times), times) == (10, sorted(times))
    for layout in layouts:
        again = planned(load_config(ling[0], [ling[1], *layout["overrides"].split()]), 64)
        assert (again.fits, again.memory.total) == (True, layout["memory_bytes"])
    too_few = plan(*ling, "--gpus", 2, "--search")
    assert (too_few["fits"], too_few["layouts"]) == (False, [])
    assert all("GiB per device" in layout["reason"] for layout in too_few["rejected"])


@pytest.mark.parametrize(
    "words",
    [
        "model=ling_tiny moe_aux_loss_coeff=0.01",
        "model=kimi_linear_tiny seq_length=30 global_batch_size=6",
        "hybrid_layer_pattern=K-|K-|K-|+- pipeline_model_parallel_size=2 virtual_pipeline_model_parallel_size=2",
        "precision=fp8 seq_length=24 tensor_model_parallel_size=2 sequence_parallel=true",
    ],
)
def test_a_suggested_layout_is_one_that_train_takes_and_every_other_has_a_reason(words):
    words += " hardware=h100"
    found = plan("quickstart", *words.split(), "--gpus", 4, "--search")
    assert found["layouts"] and all(layout["reason"].endswith(".") for layout in found["rejected"])
    # There are ten ways to share out four ranks without experts, each with and without recompute.
    assert len(found["layouts"]) + len(found["rejected"]) >= 20
    for layout in found["layouts"]:
        config = dry_run(read_layers("quickstart", [*words.split(), *layout["overrides"].split()]), 4)
        assert planned(config, 4).memory.total == layout["memory_bytes"]


def test_plan_gives_the_gpu_hours_and_names_what_it_rejects():
    """10B tokens at 6 FLOPs a parameter and 30% of 1307 TFLOP/s are 61 hours. Attention and waiting add to that."""
    assert 61 < plan(HYLO, "hardware=mi300x", "assumed_mfu=0.3", "--gpus", 8)["estimated_gpu_hours"] < 75
    twelve = cli("plan", "--config", HYLO, "hardware=mi300x", "global_batch_size=12").ok.out
    assert "up to micro_batch_size=6; memory allows" in twelve
    shown = cli("plan", "--config", "quickstart", "--gpus", 8, "--search").ok.out
    assert "GPU-hours" in shown and "does not divide" in shown and "TP8" in shown
    cli("plan", "--config", "quickstart", "transformer_impl=transformer_engine").refused("Transformer Engine")


@pytest.mark.parametrize(("name", "gpus"), [("kimi_linear_48B", 32), ("ling_3_flash", 64)])
def test_the_multi_node_experiments_fit_their_nodes(name, gpus):
    assert planned(load_config(f"{name}_BF16-pretrain", ["hardware=mi300x"]), gpus).fits


def test_a_run_that_cannot_fit_stops_and_says_what_would(tmp_path):
    too_large = cli("train", "--config", HYLO, "memory_budget_gib=24", cwd=tmp_path)
    too_large.refused("needs about", "--force", "--config quickstart model=hylo_llama_kda_tiny")
    assert not list(tmp_path.iterdir())
    tight = ["train", "--config", "quickstart", "memory_budget_gib=0.09", "train_iters=1", f"run_dir={tmp_path}"]
    cli(*tight).refused("micro_batch_size=2 fits", "stated by memory_budget_gib")
    assert "micro-batches of 2" in cli(*tight, "micro_batch_size=auto").ok.out
    cli(*tight, "train_iters=2", "--force").ok
    assert [record["tokens"] for record in records(tmp_path)] == [2048, 4096]


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (3, "tensor_model_parallel_size=3", "can be 1, 2, 4"),
        (8, "tensor_model_parallel_size=4 context_parallel_size=2 linear_cp_mode=headwise", "can be 1, 2, 4"),
        (8, "context_parallel_size=8 seq_length=16", "at least 24"),
        (2, "tensor_model_parallel_size=2 ffn_hidden_size=511", "width 511"),
        (2, "context_parallel_size=2 seq_length=33", "such as 34"),
        (1, "pipeline_model_parallel_size=2", "needs 2 ranks"),
        (3, "model=ling_tiny expert_model_parallel_size=3", "can be 1, 2, 4, 8, 16"),
        (1, "precision=fp8 seq_length=77", "multiple of 16. Use a seq_length such as 80"),
        (2, "precision=fp8 seq_length=20 context_parallel_size=2", "multiple of 32"),
        (4, "", "such as 16, or a micro_batch_size among 1, 2"),
        (2, "pipeline_model_parallel_size=2 hybrid_layer_pattern=K|-|K", "among 1, 3"),
        (2, "pipeline_model_parallel_size=2 hybrid_layer_pattern=K|-|K|- global_batch_size=12", "interleaved"),
        (4, "pipeline_model_parallel_size=4 hybrid_layer_pattern=K-", "2 layers cannot fill"),
    ],
)
def test_an_impossible_layout_is_refused_with_values_that_work(ranks, overrides, message):
    with pytest.raises(UserError, match=message):
        check_layout(load_config("quickstart", overrides.split()), ranks)


def test_tune_survives_running_out_of_memory_and_closes_in_on_the_limit(monkeypatch):
    def trial(config, ranks, size, steps):
        return tuning.Trial(size, size, 100 + size) if size <= 13 else tuning.Trial(size, failure="Out of memory")

    monkeypatch.setattr(tuning, "run_trial", trial)
    tried = []
    config = load_config("quickstart", ["global_batch_size=48"])
    assert tuning.tune(config, 1, Budget(8 * GIB, ""), 1, tried.append).micro_batch_size == 12
    assert [trial.micro_batch_size for trial in tried] == [1, 2, 4, 8, 16, 12]


@pytest.mark.slow
def test_tune_writes_an_overlay_that_trains(tmp_path):
    words = ["tune", "--config", "quickstart", "model=gdn_tiny", "seq_length=32", "global_batch_size=2", "--steps=1"]
    assert cli(*words, cwd=tmp_path).ok.out.count("tokens/s/device") == 2
    config = load_config(tmp_path / "quickstart-tuned.yaml")
    assert (config.model.preset, config.training.seq_length, config.annotation.source) == ("gdn_tiny", 32, "measured")
    assert min(config.annotation.peak_gib, config.annotation.tokens_per_s) > 0
    assert "that tune measured" in cli("plan", "--config", "quickstart-tuned.yaml", cwd=tmp_path).ok.out
    cli("train", "--config", "quickstart-tuned.yaml", "train_iters=1", cwd=tmp_path).ok
    cli(*words, cwd=tmp_path).refused("exists")
