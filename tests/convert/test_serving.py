"""Which form an export takes, and what `validate`, `convert` and the model card say about serving it."""

import dataclasses
import json
import re

import pytest
import torch
from convert_cases import our_model, random_ids, random_run, random_weights, slow_but, tiny_config
from primus_hybrid_vllm.refusals import refusals
from safetensors.torch import load_file
from stock_cases import CASES, STOCK, export_all
from support import cli, train

from primus_hybrid import export, load_config, log
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.conversion import convert
from primus_hybrid.convert.gguf import llama_logits
from primus_hybrid.convert.hf.forms import choose_form
from primus_hybrid.convert.hf.reader import load_hf_model, read_hf
from primus_hybrid.convert.plugin import plugin_obstacle
from primus_hybrid.convert.serving import serving
from primus_hybrid.shapes import ModelShape


def test_each_model_gets_its_class_and_servers():
    forms = {name: choose_form(case.config.model) for name, case in CASES.items()}
    found = {name: (form.model_type, tuple(form.servers)) for name, form in forms.items()}
    assert found == {name: case[:2] for name, case in CASES.items()}


@pytest.mark.parametrize("name", slow_but(STOCK, "more MLA heads, YaRN", "MLA first, more KDA heads", "Mamba2, tied"))
def test_the_form_keeps_the_logits_in_transformers_and_in_an_import(tmp_path, name):
    config, ids = STOCK[name].config, random_ids()
    [folder] = export_all(tmp_path, {name: STOCK[name]}).values()
    with torch.no_grad(), log.captured() as notes:
        expected = our_model(config, random_weights(config)).logits(ids)
        assert (load_hf_model(folder)(ids).logits - expected).abs().max() < 1e-4
        back = read_hf(folder)
        config.model = back.model
        assert (our_model(config, back).logits(ids) - expected).abs().max() < 1e-4
    assert back.model.pattern == STOCK[name].config.model.pattern
    ours = ("max_position_embeddings", "use_mla_nope", "full_attention_layer_ids", "pruned_heads", "rope_theta")
    assert not [key for key in ours if key in " ".join(notes.texts)]


def test_an_export_without_rope_imports_and_verifies(tmp_path):
    [folder] = export_all(tmp_path, {"llama": STOCK["Llama, no RoPE"]}).values()
    assert convert(folder, "checkpoint", tmp_path / "run").max_logit_difference < 1e-4


def test_a_head_that_is_stored_for_servers_stays_tied_in_transformers(tmp_path):
    for folder in export_all(tmp_path, {name: STOCK[name] for name in ("Mamba2, tied", "Qwen3-Next, tied")}).values():
        model = load_hf_model(folder)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert torch.equal(load_file(folder / "model.safetensors")["lm_head.weight"], model.lm_head.weight)
        assert not read_hf(folder).model.untie_embeddings_and_output_weights


def test_an_import_keeps_its_class_and_sizes_unless_a_server_would_misread_them():
    def form(**settings):
        return choose_form(tiny_config("kimi_linear_tiny", preset="kimi_linear", **settings).model)

    right = form(layernorm_epsilon=1e-5)
    assert (right.model_type, right.model.kv_lora_rank) == ("kimi_linear", 32)
    assert form(layernorm_epsilon=1e-6).model_type == "bailing_hybrid"


@pytest.mark.parametrize("size", ["370M", "1B", "3B", "7B"])
def test_kda_hybrid_is_stock_everywhere_at_its_trained_size(size):
    model = load_config(f"kda_hybrid_{size}_BF16-pretrain").model
    trained = ModelShape.from_model(model).parameters()
    assert trained == pytest.approx(float(size[:-1]) * {"M": 1e6, "B": 1e9}[size[-1]], rel=0.1)
    assert [(it.how, it.parameters) for it in serving(model)] == [("stock", trained)] * 4


@pytest.mark.skipif(not llama_logits.is_installed(), reason="needs llama.cpp: uv sync --group llama")
def test_kda_hybrids_sizes_run_in_llama_cpp(tmp_path):
    run = random_run(tmp_path / "run", STOCK["kda_hybrid"].config)
    result = convert(run, "gguf", tmp_path / "model.gguf", dtype="fp32")
    assert result.kind == "bailingmoe3" and result.max_logit_difference < 1e-3


def test_validate_names_each_engine_with_its_size_and_obstacle():
    lines = cli("validate", "hylo_llama_kda_1B", "hylo_llama_gdn_1B").ok.out.splitlines()
    transformers, vllm, sglang, llama_cpp = (line.strip() for line in lines[1:5])
    assert transformers.startswith("transformers: stock") and "for the 1,431,824,000 trained" in transformers
    assert vllm.startswith("vLLM: stock, as bailing_hybrid, with 2,413,")
    assert sglang.startswith("SGLang: not at all") and "layernorm_epsilon=1e-6" in sglang
    assert llama_cpp.startswith("llama.cpp: not at all") and "kda_safe_gate=true" in llama_cpp
    assert "with the shipped file" in lines[6] and "hybrid_layer_pattern" in lines[6]
    assert "vLLM: with the plugin" in lines[7] and "SGLang: not at all" in lines[8]


@pytest.mark.parametrize("pattern", ["K-", "G-", "M-", "*-", "+-", "+*", "-E"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        *({"linear_conv_kernel_dim": width} for width in (7, 8)),
        *({name: size} for name in ("linear_key_head_dim", "linear_value_head_dim") for size in (256, 264)),
        *({"kv_channels": size} for size in (512, 520)),
        *({"kv_lora_rank": rank} for rank in (496, 504)),
        {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128},
        *({"normalization": "LayerNorm"}, {"num_learned_positions": 64}, {"mla_second_latent_norm": True}),
    ],
    ids=str,
)
def test_validate_refuses_what_the_plugin_does(pattern, settings):
    model = ModelConfig(hybrid_layer_pattern=pattern, **{"qk_pos_emb_head_dim": 16} | settings)
    theirs, ours = refusals(dataclasses.asdict(model)), plugin_obstacle(model)
    assert bool(theirs) == bool(ours)
    assert all(re.match(r"\w+", sentence)[0] in ours for sentence in theirs)


def test_convert_and_the_card_give_the_command(tmp_path):
    run = random_run(tmp_path / "run", tiny_config("hylo_llama_kda_tiny", "K-+-", linear_value_head_dim=128))
    said = cli("convert", run, "--to", "hf", "--out", "my model", "--no-verify", cwd=tmp_path).ok.out
    assert """vllm serve 'my model' --hf-overrides '{"head_dim": 128}'""" in said
    assert "--native" in said and "sglang.launch_server" not in said
    assert """vllm serve FOLDER --hf-overrides '{"head_dim": 128}'""" in (tmp_path / "my model/README.md").read_text()
    cli("convert", run, "--to", "gguf", "--native", "--out", tmp_path / "model.gguf").refused("--native")


@pytest.mark.slow
def test_an_export_states_the_context_that_rope_was_trained_on(tmp_path):
    def stated(name, *words):
        if words:
            train(tmp_path / name, "train_iters=1", *words).ok
        export(tmp_path / name, tmp_path / f"{name}-hf", verify=False)
        return json.loads((tmp_path / f"{name}-hf/config.json").read_text())["max_position_embeddings"]

    assert stated("long", "model=llama_tiny", "seq_length=64") == 64
    assert "had 64 tokens" in (tmp_path / "long-hf/README.md").read_text()
    assert stated("tuned", f"load={tmp_path / 'long'}", "seq_length=32") == 64
    assert stated("extended", f"load={tmp_path / 'long'}", "rope_type=yarn", "rotary_scaling_factor=4") == 256
    assert stated("given", "model=llama_tiny", "max_position_embeddings=131072") == 131072
    assert stated("given-and-tuned", f"load={tmp_path / 'given'}") == 131072
    scaled = ("rope_type=llama3", "rotary_scaling_factor=4", "original_max_position_embeddings=8192")
    assert stated("scaled", "model=llama_tiny", "seq_length=32", *scaled) == 128
    assert stated("recurrent", "model=gdn_tiny") == 131072
    export(tmp_path / "long", tmp_path / "copy", to="checkpoint", verify=False)
    assert stated("copy") == 64
