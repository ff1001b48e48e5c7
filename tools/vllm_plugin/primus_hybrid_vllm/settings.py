"""The `settings` of an export's config.json, and the sizes that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

UNREAD = frozenset(
    (
        # They only steer training.
        *("preset", "width", "init_method", "init_method_std", "mtp_loss_scaling_factor"),
        *("moe_router_bias_update_rate", "moe_aux_loss_coeff", "use_mup", "mup_base_hidden_size"),
        # The export has folded this one into the weights.
        "mla_layernorm_epsilon",
        # As in the modeling file, the top level of config.json decides these, and `derived` the rest.
        *("vocab_size", "max_position_embeddings", "untie_embeddings_and_output_weights"),
        *("rotary_base", "rotary_scaling_factor", "original_max_position_embeddings"),
        *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
        *("moe_swiglu_limits", "moe_shared_swiglu_limits"),
    )
)
DERIVED = ("rope_parameters", "swiglu_limits", "shared_swiglu_limits")

HEAD_SIZES = (32, 64, 80, 96, 128, 160, 192, 224, 256, 512)
"""Heads are padded to one of these. Up to 256, the default back ends of CUDA, ROCm and the CPU take them all."""
MLA_KERNEL_SHAPES = tuple(
    (rank, plain, 64, value) for rank in (256, 512) for plain, value in ((64, 128), (128, 128), (192, 256))
)
"""The latent rank and the plain, rotated and value channels for which vLLM has MLA kernels on a GPU."""


@dataclass(frozen=True)
class Settings:
    """The defaults are for the first exports, which did not state these options."""

    hybrid_layer_pattern: str
    hidden_size: int
    ffn_hidden_size: int
    layernorm_epsilon: float

    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    kda_two_stage_gates: bool
    kda_safe_gate: bool
    kda_lower_bound: float
    kda_gate_bias: bool

    mamba_expand: int
    mamba_head_dim: int
    mamba_state_dim: int
    mamba_num_groups: int

    num_attention_heads: int
    num_query_groups: int | None
    kv_channels: int | None
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    v_head_dim: int
    mla_output_gate: bool
    rope_type: str

    num_experts: int
    moe_ffn_hidden_size: int
    moe_shared_expert_intermediate_size: int | None
    moe_router_topk: int
    moe_router_num_groups: int
    moe_router_group_topk: int
    moe_router_topk_scaling_factor: float

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    squared_relu: bool = False
    layernorm_zero_centered_gamma: bool = False
    post_norm_attention_blocks: bool = False
    linear_allow_neg_eigval: bool = False
    linear_layernorm_epsilon: float | None = None
    normalization: str = "RMSNorm"
    linear_normalization: str | None = None
    num_learned_positions: int | None = None
    mla_second_latent_norm: bool = False
    mamba_num_heads: int | None = None
    mamba_pre_norm: bool = True
    mamba_layernorm_epsilon: float | None = None
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    qk_layernorm_across_heads: bool = False
    attention_output_gate: bool = False
    attention_multiplier: float | None = None
    attention_windows: Sequence[int] = ()
    rotary_percent: float = 1.0
    moe_shared_expert_gate: bool = False
    moe_latent_size: int | None = None
    moe_router_score_function: str = "sigmoid"
    moe_router_pre_softmax: bool = False

    @classmethod
    def read(cls, stated: Mapping[str, Any]) -> "Settings":
        return cls(**{field.name: stated[field.name] for field in fields(cls) if field.name in stated})

    def has(self, symbols: str) -> bool:
        return any(symbol in self.hybrid_layer_pattern for symbol in symbols)

    def window(self, index: int) -> int | None:
        """The tokens that a query of this sublayer sees, if not all."""
        windows = self.attention_windows or [0]
        return windows[self.hybrid_layer_pattern[:index].count("*") % len(windows)] or None

    @property
    def linear_epsilon(self) -> float:
        return self.linear_layernorm_epsilon or self.layernorm_epsilon

    @property
    def kda_head_size(self) -> int:
        """vLLM's KDA kernels want keys and values of one size."""
        return max(self.linear_key_head_dim, self.linear_value_head_dim)

    @property
    def mamba_heads(self) -> int:
        return self.mamba_num_heads or self.mamba_expand * self.hidden_size // self.mamba_head_dim

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def attention_head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def latent_size(self) -> int:
        return self.kv_lora_rank + self.qk_pos_emb_head_dim

    @property
    def uses_mla_kernels(self) -> bool:
        """vLLM takes a model's attention to be all MLA, or none of it."""
        shape = (self.kv_lora_rank, self.qk_head_dim, self.qk_pos_emb_head_dim, self.v_head_dim)
        return self.has("+") and not self.has("*") and shape in MLA_KERNEL_SHAPES

    @property
    def cached_heads(self) -> int:
        """`+` and `*` layers cache one shape, because vLLM sizes its pages and workspaces by the model's."""
        return self.query_groups if self.has("*") else 1

    @property
    def cached_head_size(self) -> int:
        if self.uses_mla_kernels:
            return self.latent_size
        needed = max(self.latent_size if self.has("+") else 0, self.attention_head_size if self.has("*") else 0)
        return next(size for size in HEAD_SIZES if size >= needed)
