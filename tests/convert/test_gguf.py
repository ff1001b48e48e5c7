"""A real llama.cpp loads each GGUF, tokenizes as we do and gives our logits."""

import json
import re

import gguf
import pytest
import tokenizers
import torch
from convert_cases import LIMITS, LLAMA3, YARN, our_model, random_ids, random_run, random_weights, slow_but, tiny_config
from tokenizer_cases import LINES, chat_tokenizer, sentencepiece_folder, tiktoken_folder
from transformers.models.qwen3_5 import tokenization_qwen3_5

from primus_hybrid.convert.conversion import convert
from primus_hybrid.convert.gguf import llama_logits
from primus_hybrid.convert.gguf.export import write_gguf
from primus_hybrid.convert.gguf.vocabulary import SPLITS
from primus_hybrid.convert.targets import reachable_targets
from primus_hybrid.convert.verify import TEXT
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.data.tokenizer.ranks import PATTERNS
from primus_hybrid.errors import UserError

needs_llama_cpp = pytest.mark.skipif(
    not llama_logits.is_installed(), reason="needs llama-cpp-python: uv sync --group llama"
)

HYBRID, BOUNDED = "hylo_llama_kda_tiny", {"kda_safe_gate": True}
CASES = {
    "pure kda": ("kimi-linear", "kda_tiny", None, {}),
    "grouped kda with experts": ("kimi-linear", "kimi_linear_tiny", "KEKE", {"linear_num_key_heads": 2}),
    "bounded pure kda": ("bailingmoe3", "kda_tiny", "K-", BOUNDED),
    "kimi linear": ("kimi-linear", "kimi_linear_tiny", None, {"layernorm_epsilon": 1e-5}),
    "ling": ("bailingmoe3", "ling_tiny", None, LIMITS),
    "bounded hybrid": ("bailingmoe3", HYBRID, None, BOUNDED | {"mla_layernorm_epsilon": 0.1}),
    "bounded hybrid with yarn": ("bailingmoe3", HYBRID, "+-K-", BOUNDED | YARN),
    "bounded hybrid without rope": ("bailingmoe3", HYBRID, "+K-", BOUNDED | {"rope_type": "none"}),
    "pure gdn": ("qwen35", "gdn_tiny", None, {}),
    "gdn wide values": ("qwen35", "gdn_tiny", "G-", {"linear_value_head_dim": 32}),
    "mamba2": ("mamba2", "mamba_tiny", None, {}),
    "mamba2 with mlp": ("granitehybrid", "mamba_tiny", "M-M-", {}),
    "mamba2 with attention": ("granitehybrid", "llama_tiny", "M-*-", {}),
    "llama with yarn": ("llama", "llama_tiny", "*-", YARN),
    "llama": ("llama", "llama_tiny", None, {}),
}
QUICK = (*CASES, "qwen3.5", "nemotron with latent experts")
BIAS, QWEN, NEMOTRON = {"add_qkv_bias": True}, {"rotary_base": 100.0, "rotary_percent": 0.5}, "nemotron_h_tiny"
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 4, "moe_latent_size": None}
CASES |= {
    "llama 3": ("llama", "llama_tiny", "*-", LLAMA3),
    "llama with biases": ("llama", "llama_tiny", "*-", BIAS | {"kv_channels": 24}),
    "qwen2": ("qwen2", "llama_tiny", "*-*", BIAS),
    "qwen3": ("qwen3", "llama_tiny", "*-*-", YARN | {"qk_layernorm": True, "kv_channels": 24}),
    "qwen3.5": ("qwen35", "qwen3_5_tiny", "*-G-G*-", QWEN),
    "qwen3.5 with yarn": ("qwen35", "qwen3_5_tiny", "G-*-", QWEN | YARN),
    "qwen3.5 wide values": ("qwen35", "qwen3_5_tiny", "G-*-", {"linear_value_head_dim": 32}),
    "qwen3.5 with experts": ("qwen35moe", "qwen3_next_tiny", "GE*E", QWEN | {"preset": "qwen3_5_moe_text"}),
    "qwen3-next": ("qwen3next", "qwen3_next_tiny", None, QWEN),
    "qwen3-next without attention": ("qwen3next", "qwen3_next_tiny", "GGE", {"linear_key_head_dim": 32}),
    "nemotron": ("nemotron_h", NEMOTRON, "M-M*-", {}),
    "nemotron without attention": ("nemotron_h", NEMOTRON, "M-", {}),
    "nemotron with groups of experts": ("nemotron_h_moe", NEMOTRON, "ME*E", GROUPS),
    "nemotron with latent experts": ("nemotron_h_moe", NEMOTRON, "ME*E", {}),
    "mamba2 of a free width": ("mamba2", NEMOTRON, "MM", {}),
    "granite": ("granitehybrid", "granite_hybrid_tiny", None, {}),
    "granite without a shared expert": (
        "granitehybrid",
        "granite_hybrid_tiny",
        "MEM",
        {"moe_shared_expert_intermediate_size": None},
    ),
    "granite without mamba2": ("granite", "granite_hybrid_tiny", "*-*-", {"rope_type": "rope"}),
    "granite with experts, without mamba2": ("granite", "granite_hybrid_tiny", "*E*E", {"kv_channels": 24}),
}


@needs_llama_cpp
@pytest.mark.parametrize("case", slow_but(CASES, *QUICK))
def test_llama_cpp_gives_our_logits(tmp_path, case):
    architecture, preset, pattern, settings = CASES[case]
    config = tiny_config(preset, pattern, **settings)
    weights, tokenizer, ids = random_weights(config), load_tokenizer("bytes"), random_ids()
    assert reachable_targets(config.model) == {"hf": None, "gguf": None}
    assert write_gguf(weights, tokenizer, tmp_path / "model.gguf", "fp32") == architecture
    logits, their_ids = llama_logits.run_llama_cpp(tmp_path / "model.gguf", ids[0].tolist(), TEXT)
    assert their_ids == tokenizer.encode(TEXT)
    assert (our_model(config, weights).logits(ids)[0] - torch.from_numpy(logits)).abs().max() < 1e-3


def split_like(digits: str) -> Tokenizer:
    """GPT-2's vocabulary behind the pre-tokenizer of Llama 3 or Qwen2, whose own files are gated."""
    return split_by(PATTERNS["llama-bpe"].replace(r"\p{N}{1,3}", digits))


def split_by(pattern: str) -> Tokenizer:
    tokenizer = load_tokenizer("openai-community/gpt2")
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(pattern), "isolated")
    tokenizer.backend.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", r"\p{N}{1,3}", r"\p{N}"]
)
def test_llama_cpp_tokenizes_as_we_do(tmp_path, name):
    tokenizer = load_tokenizer(name) if "/" in name else split_like(name)
    config = tiny_config("mamba_tiny", "M", vocab_size=tokenizer.vocab_size + 3)
    write_gguf(random_weights(config), tokenizer, tmp_path / "model.gguf", "fp32")
    assert llama_logits.run_llama_cpp(tmp_path / "model.gguf", [1], TEXT)[1] == tokenizer.encode(TEXT)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("split", [tokenization_qwen3_5.PRETOKENIZE_REGEX, SPLITS["tekken"]], ids=["qwen3.5", "tekken"])
def test_llama_cpp_splits_text_as_qwen_and_nemotron_do(tmp_path, split):
    tokenizer, text = split_by(split), f"{TEXT} camelCase HTTPServer cafe\u0301s it's a.b/\n/c 12345"
    config = tiny_config("mamba_tiny", "M", vocab_size=tokenizer.vocab_size)
    write_gguf(random_weights(config), tokenizer, tmp_path / "model.gguf", "fp32")
    assert llama_logits.run_llama_cpp(tmp_path / "model.gguf", [1], text)[1] == tokenizer.encode(text)


def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(tmp_path):
    tokenizer = split_like(r"\p{N}{1,2}")
    config = tiny_config("mamba_tiny", "M", vocab_size=tokenizer.vocab_size)
    with pytest.raises(UserError, match="does not know how"):
        write_gguf(random_weights(config), tokenizer, tmp_path / "model.gguf", "fp32")


@needs_llama_cpp
def test_a_run_without_a_tokenizer_exports(tmp_path):
    run = random_run(tmp_path / "run", tiny_config("mamba_tiny", "M", vocab_size=300), tokenizer=None)
    assert convert(run, "gguf", tmp_path / "model.gguf").max_logit_difference < 1e-3


@pytest.mark.parametrize(
    "dtype, matrices, experts", [("bf16", "BF16", "BF16"), ("q8_0", "Q8_0", "Q8_0"), ("mxfp4", "Q8_0", "MXFP4")]
)
def test_small_types_hold_the_weights_to_their_precision(tmp_path, dtype, matrices, experts):
    weights = random_weights(tiny_config("ling_tiny"))
    write_gguf(weights, None, tmp_path / "model.gguf", dtype)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    for name in ("blk.0.ssm_a", "blk.0.ssm_dt.bias", "blk.1.exp_probs_b.bias", "blk.1.ffn_gate_inp.weight"):
        assert stored[name].tensor_type.name == "F32"
    for wrong_on_amx in ("attn_k_b", "attn_v_b", "ffn_down_shexp"):
        assert {tensor.tensor_type.name for name, tensor in stored.items() if wrong_on_amx in name} == {"BF16"}
    assert "blk.3.nextn.eh_proj.weight" in stored
    stacked = torch.stack([weights.read(f"layers.3.experts.{expert}.up_proj") for expert in range(16)])
    for name, storage, expected in [
        ("blk.0.attn_q.weight", matrices, weights.read("layers.0.q_proj")),
        ("blk.1.ffn_up_exps.weight", experts, stacked),
    ]:
        assert stored[name].tensor_type.name == storage
        found = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
        assert (found - expected).norm() / expected.norm() < {"BF16": 2**-8, "Q8_0": 2**-7, "MXFP4": 2**-2}[storage]


def test_nemotron_with_both_mlps_and_experts_is_refused():
    assert "only E beside its mixers" in reachable_targets(tiny_config(NEMOTRON).model)["gguf"]


@pytest.mark.parametrize(
    "preset, settings, remedy",
    [
        (HYBRID, {}, "kda_safe_gate=true"),
        (HYBRID, BOUNDED | {"num_attention_heads": 2}, "num_attention_heads=4"),
        (HYBRID, BOUNDED | YARN | {"beta_fast": 4.0}, "beta_fast=32"),
        ("kda_tiny", {"kda_gate_bias": True}, "kda_gate_bias=false"),
        ("ling_tiny", {"moe_router_topk": 6}, "moe_router_topk=4"),
        ("mamba_tiny", {"hybrid_layer_pattern": "M-", "mamba_expand": 1}, "mamba_expand=2"),
        ("llama_tiny", {"attention_windows": [8]}, "attention_windows=[]"),
        ("gdn_tiny", {"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval=false"),
        ("qwen3_next_tiny", {"moe_router_pre_softmax": True}, "moe_router_pre_softmax=false"),
    ],
)
def test_a_refusal_names_the_setting_that_lifts_it(tmp_path, preset, settings, remedy):
    config = tiny_config(preset, **settings)
    with pytest.raises(UserError, match=re.escape(remedy)):
        write_gguf(random_weights(config), None, tmp_path / "model.gguf", "fp32")
    name, value = remedy.split("=")
    assert reachable_targets(tiny_config(preset, **settings | {name: json.loads(value)}).model)["gguf"] is None


@pytest.mark.parametrize("preset", ["hylo_llama_gdn_tiny", "hylo_llama_mamba_tiny", "olmo_hybrid_tiny"])
def test_hybrids_that_llama_cpp_lacks_are_refused(preset):
    assert "no architecture for" in reachable_targets(tiny_config(preset).model)["gguf"]


@needs_llama_cpp
@pytest.mark.parametrize(
    "make",
    [
        lambda folder: sentencepiece_folder(folder, tokenizer_class="LlamaTokenizer"),
        lambda folder: tiktoken_folder(folder, "tokenization_kimi"),
        chat_tokenizer,
    ],
    ids=["sentencepiece", "kimi", "start token"],
)
def test_llama_cpp_reads_a_prompt_as_we_do(tmp_path, make):
    tokenizer, text = load_tokenizer(str(make(tmp_path))), "\n".join([TEXT, *LINES[:200]])
    config = tiny_config("mamba_tiny", "M", vocab_size=tokenizer.vocab_size)
    write_gguf(random_weights(config), tokenizer, tmp_path / "model.gguf", "fp32")
    assert llama_logits.run_llama_cpp(tmp_path / "model.gguf", [1], text)[1] == tokenizer.encode_prompt(text)
