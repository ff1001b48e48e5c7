"""Models that reach each rule of the stock classes, with the class and the servers that each must get."""

import json
import re
import shlex
from typing import NamedTuple

from convert_cases import LLAMA3, YARN, random_weights, tiny_config

from primus_hybrid.convert.hf.export import write_hf

BOTH, VLLM_ONLY, NEITHER = ("vLLM", "SGLang"), ("vLLM",), ()


class Stock(NamedTuple):
    model_type: str
    servers: tuple[str, ...]
    preset: str
    pattern: str | None = None
    settings: dict = {}  # noqa: RUF012

    @property
    def config(self):
        return tiny_config(self.preset, self.pattern, **{"max_position_embeddings": 256} | self.settings)


# The head and latent sizes of kda_hybrid_1B, in a small model.
SMALL_KDA_HYBRID = {"hidden_size": 128, "ffn_hidden_size": 256, "vocab_size": 257}
SMALL_KDA_HYBRID |= dict.fromkeys(("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"), 2)
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDE |= dict.fromkeys(("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"), 2)
KIMIS = {"layernorm_epsilon": 1e-5}
NO_ROPE = {"rope_type": "none"}
WIDE_CONVOLUTION = {"linear_conv_kernel_dim": 5}
MIXED_WINDOWS = {"attention_windows": [9, 0]}
LING, KIMI, NATIVE = "bailing_hybrid", "kimi_linear", "primus_hybrid"
# vLLM has no experts for a CPU that take a limit, so only the shared expert has one.
SHARED_LIMITS = {"moe_shared_swiglu_limits": [0.7, 0.4]}

CASES = {
    "kda_hybrid": Stock(LING, BOTH, "kda_hybrid_1B", "K-+-", SMALL_KDA_HYBRID),
    "kda with narrow keys": Stock(LING, VLLM_ONLY, "kda_tiny", "K-"),
    "kda with Kimi's epsilon": Stock(KIMI, BOTH, "kda_tiny", "K-", KIMIS | {"linear_key_head_dim": 32}),
    "Kimi": Stock(KIMI, BOTH, "kimi_linear_tiny", "K-+E", KIMIS),
    "Kimi with our epsilon": Stock(LING, BOTH, "kimi_linear_tiny", "K-+E", WIDE),
    "MLA first, more KDA heads": Stock(LING, VLLM_ONLY, "hylo_llama_kda_tiny", "+-K-", {"num_attention_heads": 2}),
    "more MLA heads, YaRN": Stock(LING, VLLM_ONLY, "hylo_llama_kda_tiny", "K-+-", YARN | {"num_attention_heads": 8}),
    "Ling, Llama 3's RoPE": Stock(LING, VLLM_ONLY, "ling_tiny", "K-+E", LLAMA3 | WIDE),
    "Ling, limits": Stock(LING, BOTH, "ling_tiny", "+EKE", SHARED_LIMITS | WIDE),
    "Ling, two shared experts": Stock(
        LING, VLLM_ONLY, "ling_tiny", "K-+E/+E", WIDE | {"moe_shared_expert_intermediate_size": 64}
    ),
    "Ling, an MLP after experts": Stock(LING, NEITHER, "ling_tiny", "KE+-", WIDE),
    "Ling, a large epsilon": Stock(LING, NEITHER, "ling_tiny", "K-+-", WIDE | {"layernorm_epsilon": 1e-2}),
    "Kimi, a large latent epsilon": Stock(
        LING, NEITHER, "kimi_linear_tiny", "K-+E", KIMIS | {"mla_layernorm_epsilon": 1e-3}
    ),
    "Ling, a large latent epsilon": Stock(LING, BOTH, "ling_tiny", "K-+-", WIDE | {"mla_layernorm_epsilon": 1e-3}),
    "Ling, a large latent": Stock(LING, NEITHER, "ling_tiny", "K-+-", WIDE | {"kv_lora_rank": 640}),
    "gdn": Stock("qwen3_5_text", BOTH, "gdn_tiny", "G-G-"),
    "Qwen3.5, YaRN": Stock("qwen3_5_text", BOTH, "qwen3_5_tiny", "G-*-G-", YARN),
    "Qwen3.5, no RoPE": Stock("qwen3_5_text", BOTH, "qwen3_5_tiny", "G-*-", NO_ROPE),
    "Qwen3.5, irregular": Stock("qwen3_5_text", VLLM_ONLY, "qwen3_5_tiny", "*-G-"),
    "Qwen3-Next, tied": Stock(
        "qwen3_next", BOTH, "qwen3_next_tiny", "GE*E", {"untie_embeddings_and_output_weights": False}
    ),
    "Qwen3-Next, YaRN": Stock("qwen3_next", BOTH, "qwen3_next_tiny", "GE*E", YARN | {"rotary_percent": 0.5}),
    "Qwen3-Next, an MLP": Stock("qwen3_next", VLLM_ONLY, "qwen3_next_tiny", "G-*E"),
    "Qwen3-Next, no attention": Stock("qwen3_next", BOTH, "qwen3_next_tiny", "GE"),
    "OLMo": Stock("olmo_hybrid", VLLM_ONLY, "olmo_hybrid_tiny", "G-*-"),
    "OLMo, wide heads": Stock(NATIVE, NEITHER, "olmo_hybrid_tiny", "G-*-", {"kv_channels": 64}),
    "Mamba2, tied": Stock("mamba2", BOTH, "mamba_tiny", "MM"),
    "Mamba2, one group": Stock("mamba2", BOTH, "mamba_tiny", "MM", {"mamba_num_groups": 1}),
    "Mamba2 with MLPs": Stock("granitemoehybrid", BOTH, "mamba_tiny", "M-"),
    "Granite": Stock("granitemoehybrid", BOTH, "granite_hybrid_tiny", "ME*E"),
    "Granite, no shared expert": Stock(
        "granitemoehybrid", BOTH, "granite_hybrid_tiny", "ME*E", {"moe_shared_expert_intermediate_size": None}
    ),
    "Granite, RoPE": Stock("granitemoehybrid", BOTH, "granite_hybrid_tiny", "M-*-", LLAMA3),
    "Granite, wide heads": Stock(NATIVE, NEITHER, "granite_hybrid_tiny", "M-*-", {"kv_channels": 64}),
    "Granite, narrow heads": Stock("granitemoehybrid", NEITHER, "granite_hybrid_tiny", "M-*-", {"kv_channels": 8}),
    "Nemotron-H": Stock("nemotron_h", BOTH, "nemotron_h_tiny", "M-*E"),
    "Nemotron-H, a wide convolution": Stock("nemotron_h", VLLM_ONLY, "nemotron_h_tiny", "M*", WIDE_CONVOLUTION),
    "Mamba2, a wide convolution": Stock("mamba2", VLLM_ONLY, "mamba_tiny", "M", WIDE_CONVOLUTION),
    "Granite, a wide convolution": Stock("granitemoehybrid", VLLM_ONLY, "mamba_tiny", "M-", WIDE_CONVOLUTION),
    "Mamba2, a wider convolution": Stock(NATIVE, NEITHER, "mamba_tiny", "M", {"linear_conv_kernel_dim": 8}),
    "Llama, past YaRN's context": Stock(NATIVE, NEITHER, "llama_tiny", "*-", YARN | {"max_position_embeddings": 512}),
    "Llama": Stock("llama", BOTH, "llama_tiny", "*-*-"),
    "Llama 3's RoPE": Stock("llama", BOTH, "llama_tiny", "*-", LLAMA3),
    "Llama, YaRN": Stock("llama", BOTH, "llama_tiny", "*-", YARN),
    "Llama, no RoPE": Stock("llama", BOTH, "llama_tiny", "*-", NO_ROPE),
    "Qwen2, windows": Stock("qwen2", BOTH, "llama_tiny", "*-*-", MIXED_WINDOWS | {"add_qkv_bias": True}),
    "Qwen3": Stock("qwen3", BOTH, "llama_tiny", "*-", {"qk_layernorm": True, "kv_channels": 64}),
    "Qwen3, windows": Stock("qwen3", BOTH, "llama_tiny", "*-*-", MIXED_WINDOWS | {"qk_layernorm": True}),
}
STOCK = {name: case for name, case in CASES.items() if case.model_type != NATIVE}


def export_all(folder, cases):
    """The folder of each case."""
    folders = {name: folder / re.sub(r"\W+", "-", name) for name in cases}
    for name, case in cases.items():
        assert write_hf(random_weights(case.config), None, folders[name], "fp32") == case.model_type, name
    return folders


def options_of_the_card(folder):
    """The arguments of `vllm.LLM` that the card's command stands for."""
    commands = re.findall(r"^vllm serve .*", (folder / "README.md").read_text(), re.MULTILINE)
    words = shlex.split(commands[0]) if commands else []
    return {"hf_overrides": json.loads(words[words.index("--hf-overrides") + 1])} if "--hf-overrides" in words else {}
