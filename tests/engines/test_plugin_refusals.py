"""The vLLM plugin's table of refusals, which needs no vLLM."""

import dataclasses
import json
import subprocess
import sys

import pytest
from convert_cases import tiny_config
from primus_hybrid_vllm.refusals import MIXERS, RULES, refusals
from support import ROOT

from primus_hybrid.config.model import ModelConfig

KERNEL_MLA = {"kv_lora_rank": 512, "qk_pos_emb_head_dim": 64, "qk_head_dim": 128, "v_head_dim": 128}
# For each rule: the layer, the ranks, a value that passes and one that does not.
EDGES = {
    "rope_type": ("*", 1, "llama3", "longrope"),
    "moe_router_score_function": ("GE", 1, "softmax", "tanh"),
    "linear_normalization": ("K", 1, "RMSNorm", "LayerNorm"),
    "linear_conv_kernel_dim": ("M", 1, 7, 8),
    "linear_key_head_dim": ("G", 1, 256, 264),
    "linear_value_head_dim": ("K", 1, 256, 264),
    "kv_channels": ("*", 1, 512, 520),
    "kv_lora_rank": ("+", 1, 480, 488),
    "linear_num_key_heads": ("K", 4, 4, 2),
    "mamba_num_heads": ("M", 4, 8, 10),
    "num_attention_heads": ("+", 4, 4, 6),
    "ffn_hidden_size": ("G-", 4, 100, 102),
    "moe_ffn_hidden_size": ("GE", 4, 100, 102),
    "moe_shared_expert_intermediate_size": ("GE", 4, None, 102),
    "mamba_num_groups": ("M", 4, 1, 2),
    "num_query_groups": ("*", 4, 2, 3),
}


def named(pattern, ranks=1, **settings):
    stated = dataclasses.asdict(ModelConfig(hybrid_layer_pattern=pattern)) | settings
    return [sentence.split()[0].split("=")[0] for sentence in refusals(stated, ranks)]


@pytest.mark.parametrize("name", [name for symbols, name, *_ in RULES if symbols != MIXERS])
def test_a_rule_names_its_setting_and_spares_other_layers(name):
    pattern, ranks, passes, fails = EDGES[name]
    assert named(pattern, ranks, **{name: passes}) == []
    assert named(pattern, ranks, **{name: fails}) == [name]
    assert named("*" if set(pattern) & set("KGM") else "G", ranks, **{name: fails}) == []


@pytest.mark.parametrize("mixer", MIXERS)
def test_layer_norms_and_learned_positions_are_refused_beside_any_mixer(mixer):
    assert named(mixer, normalization="LayerNorm") == ["normalization"]
    assert named(mixer, num_learned_positions=64) == ["num_learned_positions"]


def test_a_wide_latent_needs_the_mla_kernels():
    assert named("K+", **KERNEL_MLA) == []
    assert named("*+", **KERNEL_MLA) == named("K+", **KERNEL_MLA | {"v_head_dim": 96}) == ["kv_lora_rank"]


def test_what_it_does_not_know_or_find_is_named():
    assert named("K-", attention_sinks=True) == ["attention_sinks"]
    assert named("KS") == named("-E") == ["hybrid_layer_pattern"]
    stated = dataclasses.asdict(ModelConfig(hybrid_layer_pattern="K"))
    del stated["kda_safe_gate"]
    assert refusals(stated) == ["kda_safe_gate is missing."]


@pytest.mark.slow
def test_every_preset_is_served():
    """A new model setting fails here until the plugin computes it, or lists it as one that it need not read."""
    for path in (ROOT / "primus_hybrid/presets/model").glob("*.yaml"):
        model = tiny_config(path.stem).model
        assert refusals(dataclasses.asdict(model) | {"hybrid_layer_pattern": model.pattern.trunk}) == [], path.stem


def test_an_export_of_the_first_release_is_served():
    assert refusals(json.loads((ROOT / "tests/fixtures/hf_export_0_1/hf/config.json").read_text())["settings"]) == []


def test_the_table_needs_only_the_standard_library():
    command = [sys.executable, "-S", "-B", "-c", "import primus_hybrid_vllm.refusals"]
    subprocess.run(command, cwd=ROOT / "tools/vllm_plugin", check=True)
