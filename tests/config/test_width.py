"""`width=N` scales a model once, however its config travels; and a pattern can repeat a group."""

import dataclasses

import pytest
from support import cli, losses, notes_of, train

from primus_hybrid import UserError, load_config
from primus_hybrid.config import ModelConfig, catalog, config_yaml, read_run_config
from primus_hybrid.config.checks import check_model
from primus_hybrid.config.compose import shipped_preset
from primus_hybrid.config.resolve import config_of, finish
from primus_hybrid.config.schema import Config
from primus_hybrid.config.sweep import combinations
from primus_hybrid.config.width import at_width


def model_of(*words, source="quickstart"):
    return load_config(source, words).model


def sizes(model, names):
    return tuple(getattr(model, name) for name in names.split())


def head_size(model: ModelConfig):
    return model.kv_channels or model.hidden_size // model.num_attention_heads


def test_every_preset_is_valid_at_ordinary_widths_and_unchanged_at_its_own():
    for path in (catalog.PRESETS / "model").glob("*.yaml"):
        values = shipped_preset("model", path.stem)
        preset = Config.of(values).model
        for width in (32, 64, 96, 128, 256, 384, 1024, 5120, preset.hidden_size):
            model = Config.of(at_width(values | {"model.width": width})).model
            check_model(model)
            assert model.hidden_size == width
            assert "*" not in model.hybrid_layer_pattern or head_size(model) == head_size(preset), (path, width)
        assert dataclasses.replace(model, width=None) == preset


@pytest.mark.parametrize(
    ("words", "names", "expected"),
    [
        ("hylo_llama_kda_1B 512", "ffn_hidden_size num_attention_heads q_lora_rank kv_lora_rank", (2048, 8, 336, 32)),
        ("hylo_llama_kda_1B 512", "linear_num_key_heads linear_num_value_heads linear_key_head_dim", (4, 8, 128)),
        ("llama_1B 448", "num_attention_heads num_query_groups kv_channels", (7, 1, 64)),
        ("llama_340M 96", "num_attention_heads num_query_groups kv_channels", (2, None, 64)),
        ("mamba_370M 256", "mamba_num_heads mamba_width mamba_num_groups mamba_state_dim", (None, 512, 2, 16)),
        ("hylo_llama_mamba_3B 64", "mamba_num_heads mamba_head_dim mamba_num_groups", (1, 128, 1)),
        ("nemotron_h_tiny 256", "mamba_num_heads moe_ffn_hidden_size moe_latent_size num_experts", (24, 320, 128, 8)),
        ("llama_1B 448 num_query_groups=2", "num_attention_heads num_query_groups", (8, 2)),
        ("llama_1B 512 num_attention_heads=3", "num_attention_heads num_query_groups", (3, 3)),
        ("kda_1B 64 ffn_hidden_size=100", "ffn_hidden_size linear_num_value_heads", (100, 1)),
    ],
)
def test_sizes_follow_in_proportion_unless_they_stand_beside_the_width(words, names, expected):
    preset, width, *more = words.split()
    assert sizes(model_of(f"model={preset}", f"width={width}", *more), names) == expected


def test_the_users_own_model_is_scaled_and_a_second_width_is_refused(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("defaults: [quickstart]\nhidden_size: 256\nffn_hidden_size: 640\n")
    assert sizes(model_of("width=64", source=file), "hidden_size ffn_hidden_size num_attention_heads") == (64, 160, 1)
    assert any("ffn_hidden_size from 640 to 160" in note for note in notes_of(file, "width=64"))
    assert model_of("width=64", "ffn_hidden_size=96", source=file).ffn_hidden_size == 96
    for hidden_size in (64, 128):
        with pytest.raises(UserError, match=f"width=64 and hidden_size={hidden_size} both"):
            model_of("width=64", f"hidden_size={hidden_size}")


def test_a_saved_config_a_program_and_a_sweep_scale_once(tmp_path):
    narrow, wide = load_config("quickstart", ["width=32"]), load_config("quickstart", ["width=256"])
    assert len({config.checkpoint.run_dir for config in (narrow, wide, load_config("quickstart"))}) == 3
    (dump := tmp_path / "dump.yaml").write_text(text := config_yaml(finish(narrow)))
    assert model_of(source=dump) == model_of("width=32", source=dump) == narrow.model
    assert sizes(model_of("width=64", source=dump), "hidden_size ffn_hidden_size") == (64, 256)
    dump.write_text(text.replace("width: 32", "width: 64"))
    with pytest.raises(UserError, match="width is 64, but hidden_size is 32"):
        model_of(source=dump)

    swept = [config_of(run.layers).model for run in combinations("quickstart", ["width=32,256"])]
    assert swept == [narrow.model, wide.model]
    narrow.model.width = 256
    assert finish(finish(narrow)).values() == finish(wide).values()
    narrow.model.width = None
    assert finish(narrow).values() == finish(load_config("quickstart")).values()


@pytest.mark.slow
def test_a_scaled_run_resumes_branches_loads_and_exports(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("defaults: [quickstart]\nhidden_size: 256\nffn_hidden_size: 640\n")
    run, words = tmp_path / "run", ["--config", file, "width=64", "train_iters=3", "eval_iters=0"]
    train(run, *words, "exit_interval=2").ok
    train(run, *words).ok
    model = read_run_config(run).model
    assert (model.hidden_size, model.ffn_hidden_size) == (64, 160)
    cli("train", "--config", run, f"branch={run}@2", f"run_dir={tmp_path / 'branch'}").ok
    assert losses(tmp_path / "branch") == losses(run)
    cli("train", "--config", run, "width=32", "--dry-run").refused("hidden_size was 64 and is 32")
    for stated in ([], ["width=64"]):
        assert model_of(f"load={run}", *stated) == model
    cli("train", "--config", "quickstart", f"load={run}", "width=32", "--dry-run").refused("does not fit this model")
    cli("convert", run, "--to", "hf", "--native", "--out", tmp_path / "hf").ok


@pytest.mark.parametrize(
    ("written", "pattern"),
    [
        ("(K-+-)*2", "K-+-K-+-"),
        ("(M-*-)*2*-", "M-*-M-*-*-"),
        ("(*)*3", "***"),
        ("((K-)*2+-|)*1K-(/+-)*2", "K-K-+-|K-/+-/+-"),
        ("(K)*12", "KKKKKKKKKKKK"),
    ],
)
def test_a_repeated_group_is_written_out(written, pattern):
    assert model_of(f"hybrid_layer_pattern={written}").hybrid_layer_pattern == pattern


@pytest.mark.parametrize("written", ["(K-)", "(K-)*-", "(K-)*0", "K-*2", "(K-*2", "()*2", "(K-)*" + "9" * 4000])
def test_a_malformed_repeat_is_refused(written):
    with pytest.raises(UserError, match=r"hybrid_layer_pattern.*as in \(K-K-K-\+-\)\*7"):
        model_of(f"hybrid_layer_pattern={written}")


def test_repeats_keep_to_the_limit_and_can_be_swept():
    with pytest.raises(UserError, match="the limit is 4096"):
        model_of("hybrid_layer_pattern=((K-)*999)*999999")
    runs = combinations("quickstart", ["hybrid_layer_pattern=(K-)*2,(G-)*3"])
    assert [run.name for run in runs] == ["hybrid_layer_pattern=K-K-", "hybrid_layer_pattern=G-G-G-"]
