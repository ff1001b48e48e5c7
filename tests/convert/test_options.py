"""Whatever option a model has, its export computes the same logits or is refused."""

import dataclasses

import pytest
import torch
from convert_cases import LLAMA3, PUBLIC, our_model, random_ids, random_weights, tiny_config

from primus_hybrid.config import ModelConfig
from primus_hybrid.config.checks import check_model
from primus_hybrid.convert.abilities import PLAIN
from primus_hybrid.convert.gguf import llama_logits
from primus_hybrid.convert.gguf.export import write_gguf
from primus_hybrid.convert.hf.export import hf_model
from primus_hybrid.convert.hf.forms import choose_form
from primus_hybrid.convert.targets import REMOTE_CODE, reachable_targets
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import ModelShape

SMALL = {"hidden_size": 64, "ffn_hidden_size": 32, "kv_channels": 16, "num_attention_heads": 4, "num_query_groups": 2}
SMALL |= {"moe_ffn_hidden_size": 32, "rotary_base": 100.0, "mamba_head_dim": 16, "num_experts": 8}
STACKS = [
    *(("kda_tiny", "KK"), ("kimi_linear_tiny", "K-+E"), ("ling_tiny", "K-+E/+E"), ("gdn_tiny", "G")),
    *(("mamba_tiny", "M"), ("llama_tiny", "M*-"), ("llama_tiny", "*-*"), ("qwen3_5_tiny", "G-*-")),
    *(("qwen3_next_tiny", "GE*E"), ("nemotron_h_tiny", "M*E"), ("olmo_hybrid_tiny", "G-*-")),
    ("granite_hybrid_tiny", "ME*E"),
]
VALUES = {
    **{"embedding_multiplier": 2.0, "residual_multiplier": 0.7, "logits_scaling": 2.0, "attention_multiplier": 0.4},
    **{"attention_windows": [5], "moe_swiglu_limits": [0.5], "moe_shared_swiglu_limits": [0.5], "rotary_percent": 0.5},
    **{"linear_layernorm_epsilon": 0.01, "moe_latent_size": 32, "moe_router_topk_scaling_factor": 1.7},
    **{"mamba_num_heads": 12, "mamba_pre_norm": False, "mamba_layernorm_epsilon": 0.01},
    **{"normalization": "LayerNorm", "linear_normalization": "LayerNorm", "num_learned_positions": 128},
}
# Every target takes these over, checks them by itself, or computes the same whatever they are.
CARRIED = {
    *("preset", "hybrid_layer_pattern", "hidden_size", "ffn_hidden_size", "vocab_size", "max_position_embeddings"),
    *("untie_embeddings_and_output_weights", "layernorm_epsilon", "layernorm_zero_centered_gamma"),
    *("init_method", "init_method_std", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"),
    *("linear_value_head_dim", "linear_conv_kernel_dim"),
    *("kda_two_stage_gates", "kda_safe_gate", "kda_lower_bound", "kda_gate_bias"),
    *("mamba_expand", "mamba_num_heads", "mamba_head_dim", "mamba_state_dim", "mamba_num_groups"),
    *("num_attention_heads", "num_query_groups", "kv_channels", "q_lora_rank", "kv_lora_rank", "qk_head_dim"),
    *("qk_pos_emb_head_dim", "v_head_dim", "mla_output_gate", "mla_layernorm_epsilon"),
    *("rope_type", "rotary_base", "rotary_scaling_factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("num_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size", "moe_router_topk"),
    *("moe_router_num_groups", "moe_router_group_topk", "moe_router_bias_update_rate", "moe_aux_loss_coeff"),
    *("mtp_loss_scaling_factor", "width", "use_mup", "mup_base_hidden_size"),
}


def test_a_new_model_setting_must_be_placed():
    assert {field.name for field in dataclasses.fields(ModelConfig)} - PLAIN.keys() == CARRIED


def variants(model: ModelConfig):
    other_scores = "softmax" if model.moe_router_score_function == "sigmoid" else "sigmoid"
    switches = {name: not getattr(model, name) for name, plain in PLAIN.items() if plain is False}
    values = VALUES | switches | {"moe_router_score_function": other_scores}
    assert values.keys() >= PLAIN.keys()
    for change in [LLAMA3, *({name: value} for name, value in values.items())]:
        changed = dataclasses.replace(model, **change)
        try:
            check_model(changed)
            ModelShape.from_model(changed)
        except UserError:
            continue
        yield change, changed


@pytest.mark.slow
@pytest.mark.parametrize("preset, pattern", STACKS)
@torch.no_grad()
def test_each_option_is_honoured_or_refused(tmp_path, preset, pattern):
    config, ids = tiny_config(preset, pattern, **SMALL), random_ids(length=20)
    base = our_model(config, random_weights(config)).logits(ids)
    for change, model in list(variants(config.model)):
        config.model = model
        weights, obstacles = random_weights(config), reachable_targets(config.model)
        expected = our_model(config, weights).logits(ids)
        assert not obstacles["hf"]
        assert (hf_model(weights)(ids).logits - expected).abs().max() < 1e-4, change
        if not obstacles["gguf"] and llama_logits.is_installed() and not torch.equal(expected, base):
            write_gguf(weights, None, tmp_path / "model.gguf", "fp32")
            found = llama_logits.run_llama_cpp(tmp_path / "model.gguf", ids[0].tolist())[0]
            assert (torch.from_numpy(found) - expected[0]).abs().max() < 1e-3, change


@pytest.mark.parametrize(
    "preset, name, value",
    [
        ("llama_tiny", "normalization", "LayerNorm"),
        ("gdn_tiny", "num_learned_positions", 128),
        ("ling_tiny", "mla_second_latent_norm", True),
        ("mamba_tiny", "mamba_pre_norm", False),
        ("nemotron_h_tiny", "mamba_layernorm_epsilon", 0.01),
    ],
)
def test_a_layer_of_primus_goes_to_no_stock_class_and_no_gguf(preset, name, value):
    model = tiny_config(preset, **{name: value}).model
    assert choose_form(model).model_type == REMOTE_CODE
    assert f"needs {name}=" in reachable_targets(model)["gguf"]


def test_a_setting_that_changes_nothing_keeps_the_stock_class():
    plain = tiny_config("mamba_tiny").model
    model = dataclasses.replace(plain, mamba_layernorm_epsilon=plain.layernorm_epsilon, mla_second_latent_norm=True)
    assert choose_form(model).model_type == "mamba2" and reachable_targets(model)["gguf"] is None


@pytest.mark.parametrize("preset", PUBLIC)
def test_a_tiny_preset_goes_to_its_class(preset):
    assert choose_form(tiny_config(preset).model).model_type == PUBLIC[preset]


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset, pattern",
    [
        *((preset, None) for preset in PUBLIC),
        *(("qwen3_next_tiny", "GGE"), ("qwen3_5_tiny", "*-"), ("nemotron_h_tiny", "M-E")),
        *(("granite_hybrid_tiny", "MEM"), ("granite_hybrid_tiny", "*E")),
    ],
)
@torch.no_grad()
def test_its_class_generates_with_a_cache_what_the_engine_predicts(preset, pattern):
    config = tiny_config(preset, pattern)
    weights = random_weights(config)
    model = hf_model(weights)
    assert model.config.model_type == PUBLIC[preset]
    output = model.generate(random_ids(length=9), max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    expected = our_model(config, weights).logits(output.sequences[:, :-1])[:, -5:]
    assert (torch.stack(output.logits, 1) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    "windows, pattern, model_type",
    [([0, 5, 9], "*-*-/*-", "qwen3"), ([5, 0], "-*--*", "qwen3"), ([5, 9], "*-*-", REMOTE_CODE)],
)
@torch.no_grad()
def test_a_window_stays_with_its_layer(windows, pattern, model_type):
    config = tiny_config("llama_tiny", pattern, **SMALL, qk_layernorm=True, attention_windows=windows)
    weights, ids = random_weights(config), random_ids(length=20)
    model = hf_model(weights)
    assert model.config.model_type == model_type
    assert (model(ids).logits - our_model(config, weights).logits(ids)).abs().max() < 1e-4
