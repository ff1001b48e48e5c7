"""What the plugin cannot compute. It imports neither torch nor vLLM, so that a config can be checked anywhere."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

from primus_hybrid_vllm.settings import HEAD_SIZES, UNREAD, Settings


class Rule(NamedTuple):
    symbols: str
    """The layers that it is about."""
    setting: str
    holds: Callable[[Settings, int], bool]
    """Of the settings and the tensor-parallel size."""
    otherwise: str


def _splits(symbols: str, name: str, attribute: str | None = None) -> Rule:
    def holds(s: Settings, ranks: int) -> bool:
        return (getattr(s, attribute or name) or 0) % ranks == 0

    return Rule(symbols, name, holds, "must be a multiple of the tensor-parallel size")


MIXERS = "KGM+*"
RULES = (
    Rule(MIXERS, "normalization", lambda s, _: s.normalization == "RMSNorm", "is not built"),
    Rule("KG", "linear_normalization", lambda s, _: s.linear_normalization in (None, "RMSNorm"), "is not built"),
    Rule(MIXERS, "num_learned_positions", lambda s, _: not s.num_learned_positions, "is not built"),
    Rule("+*", "rope_type", lambda s, _: s.rope_type in ("none", "rope", "yarn", "llama3"), "is not known"),
    Rule(
        "E",
        "moe_router_score_function",
        lambda s, _: s.moe_router_score_function in ("sigmoid", "softmax"),
        "is not known",
    ),
    Rule(
        "KGM",
        "linear_conv_kernel_dim",
        lambda s, _: s.linear_conv_kernel_dim <= 7,
        "must be at most 7 for vLLM's convolution kernels",
    ),
    Rule(
        "KG", "linear_key_head_dim", lambda s, _: s.linear_key_head_dim <= 256, "must be at most 256 for vLLM's scans"
    ),
    Rule(
        "K", "linear_value_head_dim", lambda s, _: s.linear_value_head_dim <= 256, "must be at most 256 for vLLM's KDA"
    ),
    Rule(
        "*",
        "kv_channels",
        lambda s, _: s.attention_head_size <= HEAD_SIZES[-1],
        f"must give heads of at most {HEAD_SIZES[-1]} channels",
    ),
    Rule(
        "+",
        "kv_lora_rank",
        lambda s, _: s.latent_size <= HEAD_SIZES[-1] or s.uses_mla_kernels,
        f"and qk_pos_emb_head_dim must add up to at most {HEAD_SIZES[-1]}, unless the stack has no * layer and "
        "sizes such as kv_lora_rank=512 qk_pos_emb_head_dim=64 qk_head_dim=128 v_head_dim=128",
    ),
    _splits("KG", "linear_num_key_heads"),
    _splits("M", "mamba_num_heads", "mamba_heads"),
    _splits("+*", "num_attention_heads"),
    _splits("-", "ffn_hidden_size"),
    _splits("E", "moe_ffn_hidden_size"),
    _splits("E", "moe_shared_expert_intermediate_size"),
    Rule(
        "M",
        "mamba_num_groups",
        lambda s, ranks: s.mamba_num_groups == 1 or s.mamba_num_groups % ranks == 0,
        "must be 1 or a multiple of the tensor-parallel size",
    ),
    Rule(
        "*",
        "num_query_groups",
        lambda s, ranks: s.query_groups % ranks == 0 or ranks % s.query_groups == 0,
        "must be a multiple or a divisor of the tensor-parallel size",
    ),
)

_PLAIN_CACHES = ("auto", "bfloat16", "float16")
ENGINE_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "--quantization": lambda config: config.model_config.quantization,
    "--speculative-config": lambda config: config.speculative_config,
    "--enable-lora": lambda config: config.lora_config,
    "--use-replayssm": lambda config: config.cache_config.use_replayssm,
    "an 8-bit --mamba-ssm-cache-dtype": lambda config: "8" in config.cache_config.mamba_ssm_cache_dtype,
    "a quantised --kv-cache-dtype": lambda config: config.cache_config.cache_dtype not in _PLAIN_CACHES,
    "VLLM_MLA_DISABLE": lambda config: config.model_config.is_deepseek_mla and not config.model_config.use_mla,
    "--enable-expert-parallel": lambda config: config.parallel_config.enable_expert_parallel,
    "--decode-context-parallel-size": lambda config: config.parallel_config.decode_context_parallel_size > 1,
    "--prefill-context-parallel-size": lambda config: config.parallel_config.prefill_context_parallel_size > 1,
}
"""Options of vLLM's that the plugin lacks, and whether a `VllmConfig` uses each. vLLM refuses a pipeline by itself."""


def refusals(stated: Mapping[str, Any], tensor_parallel_size: int = 1) -> list[str]:
    """A sentence for each of an export's `settings` that stands in the way. It begins with the setting's name."""
    known = {field.name for field in fields(Settings)} | UNREAD
    required = {field.name for field in fields(Settings) if field.default is MISSING}
    unknown = [f"{name} is not known to this version of the plugin." for name in sorted(stated.keys() - known)]
    missing = [f"{name} is missing." for name in sorted(required - stated.keys())]
    if unknown or missing:
        return unknown + missing
    s = Settings.read(stated)
    if others := sorted(set(s.hybrid_layer_pattern) - set("KGM+*-E")):
        return [f"hybrid_layer_pattern has {symbol}, for which the plugin has no layer." for symbol in others]
    if not s.has(MIXERS):
        return ["hybrid_layer_pattern has no mixer."]
    return [
        f"{name}={getattr(s, name)} {sentence}."
        for symbols, name, holds, sentence in RULES
        if s.has(symbols) and not holds(s, tensor_parallel_size)
    ]
