import re
import subprocess
import sys

import pytest
from support import FAMILIES, PUBLIC_FAMILIES, cli, on_ranks

from primus_hybrid import UserError, build_model, load_config
from primus_hybrid.config import catalog, config_yaml
from primus_hybrid.config.resolve import config_of
from primus_hybrid.config.sweep import combinations
from primus_hybrid.planning.layout import check_layout
from primus_hybrid.planning.machine import profile_budget
from primus_hybrid.planning.plan import make_plan
from primus_hybrid.shapes import ModelShape

PARAMETERS = {
    "kda_300M": 303_543_136,
    "kda_1B": 1_175_137_536,
    "gdn_300M": 307_767_232,
    "gdn_1B": 1_203_441_152,
    "mamba_370M": 368_363_008,
    "hylo_llama_gdn_300M": 309_280_624,
    "hylo_llama_gdn_1B": 1_211_278_208,
    "hylo_llama_kda_1B": 1_431_824_000,
    "hylo_llama_mamba_300M": 356_733_952,
    "hylo_llama_mamba_1B": 1_286_886_272,
    "hylo_llama_mamba_3B": 3_377_311_592,
    "hylo_llama_mamba_8B": 7_859_674_624,
    "llama_1B": 1_235_814_400,
    "kimi_linear_48B": 49_122_675_072,
    "ling_3_flash": 127_486_384_608,
    "qwen3_5_9B": 8_953_803_264,
    "qwen3_next_80B": 79_674_391_296,
    "nemotron_h_8B": 8_100_852_736,
    "olmo_hybrid_7B": 7_430_870_688,
    "granite_hybrid_7B": 6_939_037_248,
    "hybrid_moe_39B": 38_456_152_576,
}
MODELS = catalog.preset_names("model")


def with_model(name, *overrides):
    return load_config("quickstart", [f"model={name}", "mock_data=true", *overrides])


def built_sizes():
    sizes = {}
    for name in MODELS:
        # One row of padding a rank would hide a miscount, so the tables are counted without theirs.
        model = build_model(with_model(name), meta=True)
        tables = 1 if model.shape.tied else 2
        padding = tables * (model.chunks[0].vocab_size - model.shape.vocab_size) * model.shape.hidden
        assert all(parameter.is_meta for parameter in model.parameters())
        sizes[name] = sum(parameter.numel() for parameter in model.parameters()) - padding
    return sizes


def test_every_model_builds_on_the_meta_device_with_its_stated_size():
    sizes = on_ranks(1, built_sizes)[0]
    assert sizes == {name: ModelShape.from_model(with_model(name).model).parameters() for name in MODELS}
    assert {name: sizes[name] for name in PARAMETERS} == PARAMETERS


@pytest.mark.parametrize(
    ("name", "rotary_base", "positions"),
    [
        ("qwen3_5_9B", 1e7, 262144),
        ("qwen3_next_80B", 1e7, 262144),
        ("nemotron_h_8B", None, 8192),
        ("olmo_hybrid_7B", None, 65536),
        ("granite_hybrid_7B", None, 131072),
        ("kimi_linear_48B", None, 1048576),
        ("ling_3_flash", 6e6, 262144),
    ],
)
def test_a_released_models_preset_has_its_positions(name, rotary_base, positions):
    model = with_model(name).model
    assert (None if model.rope_type == "none" else model.rotary_base) == rotary_base
    assert model.max_position_embeddings == positions


def test_a_run_of_a_preset_that_is_gone_opens_by_its_own_config(tmp_path):
    saved = config_yaml(with_model("hybrid_moe_39B")).replace("hybrid_moe_39B", "granite_hybrid_39B")
    (tmp_path / "config.yaml").write_text(saved)
    assert load_config(tmp_path).model.num_experts == 8
    with pytest.raises(UserError, match="no model preset"):
        with_model("granite_hybrid_39B")


def test_lings_trunk_has_the_released_size():
    trunk = with_model("ling_3_flash").model.pattern.trunk
    model = with_model("ling_3_flash", f"hybrid_layer_pattern={trunk}").model
    assert ModelShape.from_model(model).parameters() == 124_414_191_072


@pytest.mark.parametrize("name", MODELS)
def test_a_name_says_what_the_model_is(name):
    model = with_model(name).model
    mixers = set(model.pattern.symbols) - {"-", "E"}
    recurrent = {"kda": "K", "gdn": "G", "mamba": "M"}
    if hybrid := re.fullmatch(r"hylo_llama_(kda|gdn|mamba)_\w+", name):
        assert mixers == {recurrent[hybrid[1]], "+"}
        assert model.pattern.trunk.count("+") * 8 == len(model.pattern.trunk)
    elif name.startswith("kda_hybrid"):
        assert mixers == {"K", "+"}
    else:
        family = name.partition("_")[0]
        public = {"qwen3": "G*", "olmo": "G*", "nemotron": "M*", "granite": "M*", "hybrid": "M*"}
        assert mixers == set((recurrent | public | {"llama": "*", "kimi": "K+", "ling": "K+"})[family])
    size = ModelShape.from_model(model).parameters()
    if stated := re.search(r"_(\d+)([MB])$", name):
        assert 0.9 < size / (int(stated[1]) * {"M": 1e6, "B": 1e9}[stated[2]]) < 1.5
    elif name.endswith("_tiny"):
        assert 0.9e6 < size < 1.3e6
        assert model.vocab_size == 257


@pytest.mark.parametrize("name", [*FAMILIES, *PUBLIC_FAMILIES])
def test_tiny_models_divide_by_tp_and_cp(name):
    check_layout(
        with_model(name, "tensor_model_parallel_size=2", "context_parallel_size=2", "linear_cp_mode=headwise"), 4
    )


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_experiment_holds_a_whole_schedule_at_any_batch(name):
    experiment = f"{name}_BF16-pretrain.yaml"
    assert load_config(experiment).training.train_iters == 50
    warm_ups = set()
    for batch in (8, 32):
        config = load_config(experiment, ["train_data_path=corpus.jsonl", f"global_batch_size={batch}"])
        assert config.model.preset == name
        assert config.optimizer.lr_decay_iters == config.training.train_iters
        tokens = 1e12 if "E" in config.model.pattern.symbols else 1e10
        assert 0 <= config.training.train_iters * config.tokens_per_step - tokens < config.tokens_per_step
        warm_ups.add(config.optimizer.lr_warmup_iters * config.tokens_per_step)
    assert len(warm_ups) == 1


def test_the_long_gdn_run_has_100b_tokens():
    assert load_config("gdn_1B_BF16-100B-pretrain", ["train_data_path=x"]).training.train_iters == 95368


def test_validate_passes_every_shipped_file_and_presets_lists_them():
    assert cli("validate").ok.out.count("ok  ") == len(catalog.experiment_names()) + len(catalog.overlay_paths())
    listed = cli("presets").ok.out
    assert all(name in listed for name in [*MODELS, *catalog.experiment_names(), "mi355x", "1,431,824,000"])


def test_commands_that_answer_at_once_never_import_torch():
    script = """
import sys
from primus_hybrid.cli import main
for line in ("presets", "validate kda_1B", "plan --config quickstart --search", "train --config quickstart --dry-run"):
    assert main(line.split()) == 0
assert main("train --config hylo_llama_mamba_8B_BF16-pretrain memory_budget_gib=20".split()) == 2
assert main("train --config quickstart --nproc 3 tensor_model_parallel_size=3".split()) == 2
assert main("ladder --config quickstart split=9,1 --widths 32 64 96 --dry-run".split()) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_ablation_set_matches_in_size_and_shares_a_schedule():
    names = [name for name in MODELS if name.endswith("_340M")]
    words = [f"model={','.join(names)}", "train_data_path=corpus"]
    runs = [config_of(run.layers) for run in combinations("ablation_340M", words)]
    sizes = [ModelShape.from_model(run.model).parameters() for run in runs]
    assert len(runs) == 7 and max(sizes) < 1.01 * min(sizes)
    assert all((run.training, run.optimizer) == (runs[0].training, runs[0].optimizer) for run in runs)


@pytest.mark.parametrize("size", ["1B", "3B"])
@pytest.mark.parametrize(("context", "length"), [("8K", 8192), ("64K", 65536)])
def test_the_upcycling_stages_have_hylos_tokens_and_fit_a_node(size, context, length):
    words = ["train_data_path=corpus.jsonl", "hardware=h100"]
    stages = [load_config(f"upcycle_llama_{size}-{stage}", words) for stage in ("align", f"distill-{context}")]
    tokens = [config.tokens_after(config.training.train_iters) for config in stages]
    assert (tokens[0], sum(tokens)) == pytest.approx((1.36e9, 10e9), rel=1e-3)
    assert stages[1].training.seq_length == length
    for config in stages:
        plan = make_plan(config, 8, profile_budget(config), gpu=True)
        assert plan.fits and plan.memory.teacher > 0.8 * plan.memory.weights
