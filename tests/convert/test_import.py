"""Models that transformers or FLA created and saved come in with their logits."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from convert_cases import FAMILIES, PUBLIC, YARN, random_ids, random_run, random_tensors, tiny_config
from safetensors.torch import load_file, save_file

from primus_hybrid import load_model
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.convert.conversion import convert
from primus_hybrid.convert.hf.configs import config_class, model_class
from primus_hybrid.convert.hf.reader import read_hf
from primus_hybrid.errors import UserError

SIZES = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 256}
BLOCKS = SIZES | {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
MLA_MOE = {"kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
MLA_MOE |= {"num_local_experts": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 4, **MIXED, **BLOCKS}
ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
THEIR_CONFIGS = {
    "kimi_linear": MLA_MOE | {"linear_head_dim": 16, "linear_num_heads": 2},
    "bailing_hybrid": MLA_MOE
    | {"head_dim": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "q_lora_rank": 24}
    | {"expert_swiglu_limit_list": [0, 0.5], "share_expert_swiglu_limit_list": [0, 0.7]}
    | {"max_position_embeddings": 128, "rope_parameters": ROPE | {"mscale": 1.2, "mscale_all_dim": 0.6}},
    "qwen3_5_text": BLOCKS
    | {"layer_types": ["linear_attention"] * 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 24},
    "mamba2": SIZES | {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "granitemoehybrid": BLOCKS
    | MIXED
    | {"num_local_experts": 0, "shared_intermediate_size": 80, "tie_word_embeddings": True, "num_key_value_heads": 2}
    | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.4},
    "llama": BLOCKS | {"num_key_value_heads": 2, "max_position_embeddings": 128, "rope_parameters": ROPE},
}


IMPORTED = {"preset": "bailing_hybrid"}
"""It keeps the sizes of its MLA, where any other model is padded for servers."""
WITH_ZEROS = [
    ("qwen3_next_tiny", {"hybrid_layer_pattern": "GGE"}),
    ("granite_hybrid_tiny", {"hybrid_layer_pattern": "MEM"}),
    ("nemotron_h_tiny", {"hybrid_layer_pattern": "M-M"}),
    ("llama_tiny", {"hybrid_layer_pattern": "-*--*", "qk_layernorm": True, "attention_windows": [0, 9]}),
    ("olmo_hybrid_tiny", {"hybrid_layer_pattern": "G*-+", "attention_windows": [9]}),
]


def their_model(folder, model_type: str, shard: str = "5GB", **changes):
    torch.manual_seed(0)
    model = model_class(model_type)(config_class(model_type)(**THEIR_CONFIGS[model_type] | changes)).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn(tensor.shape)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


@pytest.mark.parametrize("model_type", THEIR_CONFIGS)
def test_a_transformers_model_keeps_its_logits(tmp_path, model_type):
    model, ids = their_model(tmp_path / "theirs", model_type, shard="100KB"), random_ids()
    assert convert(tmp_path / "theirs", "checkpoint", tmp_path / "run").max_logit_difference < 1e-4
    assert (load_model(tmp_path / "run", cpu=True).logits(ids) - model(ids, use_cache=False).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    "preset, settings",
    [*((preset, {}) for preset in FAMILIES), ("llama_tiny", {"rope_type": "none"}), ("ling_tiny", YARN | IMPORTED)]
    + [pytest.param(preset, {}, marks=pytest.mark.slow) for preset in PUBLIC]
    + [pytest.param(preset, settings, marks=pytest.mark.slow) for preset, settings in WITH_ZEROS],
)
def test_an_export_comes_back_as_the_same_model(tmp_path, preset, settings):
    config = tiny_config(preset, **settings)
    convert(random_run(tmp_path / "run", config), "hf", tmp_path / "hf", dtype="fp32", verify=False)
    convert(tmp_path / "hf", "checkpoint", tmp_path / "back", verify=False)
    back = open_checkpoint(tmp_path / "back")
    assert back.config.model.pattern == config.model.pattern
    assert (tmp_path / "back/tokenizer/tokenizer.json").is_file()
    before, after = (load_model(tmp_path / name, cpu=True).logits(random_ids()) for name in ("run", "back"))
    assert (before - after).abs().max() < 1e-4
    for name, tensor in random_tensors(config).items():
        is_padded = name.startswith("mtp.0.layers.0.") and "preset" not in settings
        if name.startswith("mtp.") and not is_padded:
            assert torch.equal(back.read(name), tensor)


@pytest.mark.parametrize(
    "model_type, changes, cause",
    [
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
            "plain RoPE and YaRN",
        ),
        ("bailing_hybrid", {"n_group": 2, "topk_group": 1}, "best two"),
        ("granitemoehybrid", {"num_local_experts": 2, "num_experts_per_tok": 1}, "moe_router_topk is 1"),
    ],
)
def test_a_model_that_we_cannot_compute_is_refused(tmp_path, model_type, changes, cause):
    their_model(tmp_path, model_type, **changes)
    with pytest.raises(UserError, match=cause):
        read_hf(tmp_path)


def test_a_damaged_folder_is_named(tmp_path):
    their_model(tmp_path, "llama")
    file, tensors = (
        tmp_path / "model.safetensors",
        {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()},
    )
    for damage, cause in [
        (lambda: save_file(tensors | {"model.extra": torch.ones(1)}, file), "model.extra has no counterpart"),
        (lambda: save_file(tensors | {"model.norm.weight": torch.ones(3)}, file), r"has the shape \(3,\)"),
        (lambda: file.write_bytes(file.read_bytes()[:-9]), "cut short"),
        (file.unlink, "model.safetensors is missing"),
        (lambda: (tmp_path / "config.json").write_text('{"model_type": "gpt2"}'), "of type gpt2"),
        (lambda: (tmp_path / "config.json").write_text("{"), "not a JSON object"),
    ]:
        damage()
        with pytest.raises(UserError, match=cause):
            read_hf(tmp_path)


@pytest.mark.slow
def test_flas_models_keep_their_logits_and_export_again(tmp_path):
    subprocess.run([sys.executable, Path(__file__).with_name("fla_oracle.py"), tmp_path], check=True)
    for name in ("kda", "bounded_kda", "gdn", "doubled_beta"):
        ids, logits = torch.load(tmp_path / f"{name}.pt")
        run = tmp_path / f"{name}-run"
        convert(tmp_path / name, "checkpoint", run)
        assert (load_model(run, cpu=True).logits(ids) - logits).abs().max() < 1e-4
        assert convert(run, "hf", tmp_path / f"{name}-hf", dtype="fp32").max_logit_difference < 1e-4
