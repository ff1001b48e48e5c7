"""Tells vLLM's engine about an export before any layer is built, and refuses what cannot be served."""

from typing import Any

from transformers import PreTrainedConfig
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from primus_hybrid_vllm import MODEL_TYPE
from primus_hybrid_vllm.refusals import ENGINE_OPTIONS, refusals
from primus_hybrid_vllm.settings import DERIVED, Settings

_OVERRIDABLE = ("max_position_embeddings", "head_dtype")
_ROPE_AT_THE_TOP = ("rope_parameters", "rope_scaling", "rope_theta")


def refuse(reasons: list[str]) -> None:
    if reasons:
        raise ValueError(f"The primus-hybrid plugin cannot serve this: {' '.join(reasons)}")


def settings_of(vllm_config: VllmConfig) -> Settings:
    return Settings.read(vllm_config.model_config.hf_config.settings)


def _engine_fields(s: Settings) -> dict[str, Any]:
    """What vLLM looks for at the top level of a config."""
    # Each layer states its own window. "sliding_attention" would make vLLM take a Transformer for a hybrid.
    kinds = dict.fromkeys("KGM", "linear_attention") | dict.fromkeys("+*", "full_attention")
    layer_types = [kinds[symbol] for symbol in s.hybrid_layer_pattern if symbol in kinds]
    stated = {
        "layer_types": layer_types,
        "num_hidden_layers": len(layer_types),
        "sliding_window": None,
        "num_attention_heads": s.num_attention_heads if s.has("+*") else 0,
        "num_key_value_heads": s.cached_heads,
        "head_dim": s.cached_head_size,
        "mamba_chunk_size": 128,
    }
    if s.has("G"):
        stated["linear_allow_neg_eigval"] = s.linear_allow_neg_eigval
    if s.has("G") and not s.has("K"):
        # By these vLLM chooses a vendor's kernel for GDN. KDA shares GDN's metadata, and needs that of Triton's.
        stated |= {"linear_key_head_dim": s.linear_key_head_dim, "linear_value_head_dim": s.linear_value_head_dim}
    if s.uses_mla_kernels:
        stated |= {name: getattr(s, name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        stated |= {"qk_nope_head_dim": s.qk_head_dim, "qk_rope_head_dim": s.qk_pos_emb_head_dim}
    if s.has("E"):
        stated |= {"num_experts": s.num_experts, "num_experts_per_tok": s.moe_router_topk}
    return stated


class PrimusHybridConfig(PreTrainedConfig):
    """Takes the place of the export's own config class, which would need --trust-remote-code."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, settings: dict | None = None, derived: dict | None = None, **kwargs: Any) -> None:
        self.settings, self.derived = settings or {}, derived or {}
        refuse(refusals(self.settings))
        refuse([f"derived.{name} is not known." for name in sorted(self.derived.keys() - DERIVED)])
        refuse([f"derived.{name} is missing." for name in DERIVED if name not in self.derived])
        refuse([f"{name} is read only from `derived`." for name in _ROPE_AT_THE_TOP if kwargs.get(name)])
        super().__init__(**kwargs | _engine_fields(Settings.read(self.settings)))


class ArchitectureReader(ModelArchConfigConvertorBase):
    def is_deepseek_mla(self) -> bool:
        return Settings.read(self.hf_text_config.settings).uses_mla_kernels


def _unsafe_options(vllm_config: VllmConfig) -> list[str]:
    """Options under which one of vLLM's layers that this stack has would go wrong without an error."""
    s, cache = settings_of(vllm_config), vllm_config.cache_config
    reasons = []
    if s.has("K") and (envs.VLLM_USE_BREAKABLE_CUDAGRAPH or envs.VLLM_BATCH_INVARIANT):
        reasons.append(
            "VLLM_USE_BREAKABLE_CUDAGRAPH, which VLLM_BATCH_INVARIANT turns on, would capture KDA's scan with the "
            "metadata of a dummy batch."
        )
    # Beside attention, vLLM aligns the blocks itself.
    is_unaligned = cache.user_specified_block_size and cache.block_size % 64
    if s.has("G") and not s.has("K+*") and cache.enable_prefix_caching and is_unaligned:
        reasons.append("--block-size must be a multiple of 64, or GDN's kernels would not save a prefix's state.")
    if s.has("E") and vllm_config.parallel_config.data_parallel_size > 1:
        reasons.append("--data-parallel-size is not supported with experts.")
    if s.uses_mla_kernels and s.kv_lora_rank != 512 and envs.VLLM_ROCM_USE_AITER and envs.VLLM_ROCM_USE_AITER_MLA:
        reasons.append("VLLM_ROCM_USE_AITER_MLA needs kv_lora_rank=512.")
    return reasons


class EngineCheck(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        model, ranks = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
        overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
        refuse([f"--hf-overrides cannot change {name}." for name in overrides if name not in _OVERRIDABLE])
        refuse([f"{flag} is not supported." for flag, is_used in ENGINE_OPTIONS.items() if is_used(vllm_config)])
        refuse(refusals(model.hf_config.settings, ranks))
        refuse(_unsafe_options(vllm_config))
        # Training keeps recurrent states in fp32. vLLM would round them to the model's type at every token.
        if settings_of(vllm_config).has("GM") and vllm_config.cache_config.mamba_ssm_cache_dtype == "auto":
            vllm_config.cache_config.mamba_ssm_cache_dtype = "float32"
