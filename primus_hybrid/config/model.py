"""The `model` section: everything that decides the function a checkpoint computes."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from primus_hybrid.config.keys import FIXED, RESUME, Section, key
from primus_hybrid.config.pattern import Pattern


@dataclass
class ModelConfig(Section):
    preset: str = key(
        "custom", RESUME, "The preset these values came from. Choose one with `model=NAME`.", decides_losses=False
    )
    hybrid_layer_pattern: str = key(
        "",
        FIXED,
        "One symbol per sublayer: `K` KDA, `G` Gated DeltaNet, `M` Mamba2, `+` MLA, `*` grouped-query attention, "
        "`-` MLP, `E` MoE. A vertical bar ends a pipeline stage and `/` begins a multi-token prediction block. "
        "`(GROUP)*N` repeats a group.",
    )
    hidden_size: int = key(1024, FIXED, "Width of the residual stream.", least=1)
    width: int | None = key(
        None,
        RESUME,
        "Makes the model this wide. Head counts, MLPs and latents follow in proportion, and head sizes stay.",
        least=1,
        decides_losses=False,
    )
    ffn_hidden_size: int = key(4096, FIXED, "Width of a dense MLP.", least=1)
    squared_relu: bool = key(False, FIXED, "MLPs and experts have two matrices and a squared ReLU in place of SwiGLU.")
    vocab_size: int = key(
        128256,
        FIXED,
        "Rows of the embedding. With real data it is the tokenizer's size. A larger value keeps spare rows.",
        least=2,
    )
    untie_embeddings_and_output_weights: bool = key(False, FIXED, "Give the output head its own matrix.")
    num_learned_positions: int | None = key(
        None,
        FIXED,
        "Rows of a table of absolute positions that is added to the embedding, if any. They count from the start "
        "of each isolated document, and limit `seq_length`.",
        least=1,
    )
    normalization: str = key(
        "RMSNorm",
        FIXED,
        "`LayerNorm` subtracts the mean and adds a bias. Mamba2's gated norm is an RMSNorm in any case.",
        choices=("RMSNorm", "LayerNorm"),
    )
    layernorm_epsilon: float = key(1e-6, FIXED, "Epsilon of every norm but MLA's latent ones.", above=0)
    layernorm_zero_centered_gamma: bool = key(
        False,
        FIXED,
        "The norms of the stream, of queries and of keys are as exact as `1 + w`: a bf16 run keeps them in fp32. "
        "Checkpoints hold the whole scale.",
    )
    post_norm_attention_blocks: bool = key(
        False, FIXED, "Each `*` layer, and an MLP or MoE right after it, normalises its output and not its input."
    )
    embedding_multiplier: float = key(1.0, FIXED, "Multiplies a token's embedding where it enters the stream.", above=0)
    residual_multiplier: float = key(1.0, FIXED, "Multiplies what each sublayer adds to the stream.", above=0)
    logits_scaling: float = key(1.0, FIXED, "Divides the logits.", above=0)
    init_method: str = key(
        "quiet",
        RESUME,
        "How a new run's weights start. `quiet` makes the mixers add little at first; `primus` is Primus's way.",
        choices=("quiet", "primus"),
        decides_losses=False,
    )
    init_method_std: float = key(0.02, FIXED, "Standard deviation of the initial matrices.", above=0)
    use_mup: bool = key(
        False,
        FIXED,
        "muP: `lr`, `weight_decay`, `adam_eps` and `init_method_std` are those of the model at "
        "`mup_base_hidden_size`, and each tensor's own follow from them.",
    )
    mup_base_hidden_size: int | None = key(None, FIXED, "The width at which muP changes nothing.", least=1)
    max_position_embeddings: int = key(
        131072,
        RESUME,
        "Context length written into exports. Unless it is given, a model with RoPE states the longest that it was "
        "trained on, or what its scaling extends that to.",
        least=1,
        decides_losses=False,
    )

    linear_num_key_heads: int = key(8, FIXED, "KDA and GDN query and key heads.", least=1)
    linear_num_value_heads: int = key(8, FIXED, "KDA and GDN value heads, a multiple of the key heads.", least=1)
    linear_key_head_dim: int = key(64, FIXED, "KDA and GDN key channels per head.", least=1)
    linear_value_head_dim: int = key(64, FIXED, "KDA and GDN value channels per head.", least=1)
    linear_conv_kernel_dim: int = key(4, FIXED, "Width of the convolution in KDA, GDN and Mamba2.", least=2)
    linear_allow_neg_eigval: bool = key(False, FIXED, "KDA's and GDN's beta is twice the sigmoid.")
    linear_normalization: str | None = key(
        None,
        FIXED,
        "The kind of KDA's and GDN's output norm. Default: `normalization`.",
        choices=("RMSNorm", "LayerNorm"),
    )
    linear_layernorm_epsilon: float | None = key(
        None, FIXED, "Epsilon of KDA's and GDN's output norm. Default: `layernorm_epsilon`.", above=0
    )
    kda_two_stage_gates: bool = key(True, FIXED, "Low-rank decay and output gates, of rank `linear_value_head_dim`.")
    kda_safe_gate: bool = key(False, FIXED, "Bounded log-decay (`kda_lower_bound` x sigmoid) instead of softplus.")
    kda_lower_bound: float = key(-5.0, FIXED, "Lowest log-decay per token under `kda_safe_gate`.", below=0)
    kda_gate_bias: bool = key(False, FIXED, "A bias on KDA's output gate, as in FLA. No class in transformers has one.")

    mamba_expand: int = key(2, FIXED, "Mamba2's inner width over `hidden_size`.", least=1)
    mamba_num_heads: int | None = key(None, FIXED, "Mamba2 heads. It wins over `mamba_expand`.", least=1)
    mamba_head_dim: int = key(64, FIXED, "Mamba2 channels per head.", least=1)
    mamba_state_dim: int = key(64, FIXED, "Mamba2 state size.", least=1)
    mamba_num_groups: int = key(8, FIXED, "Groups of Mamba2 heads that share B, C and a norm.", least=1)
    mamba_pre_norm: bool = key(True, FIXED, "False gives Mamba2 the residual stream as it is, with no norm before it.")
    mamba_layernorm_epsilon: float | None = key(
        None, FIXED, "Epsilon of Mamba2's gated norm. Default: `layernorm_epsilon`.", above=0
    )

    num_attention_heads: int = key(16, FIXED, "Heads of MLA and of grouped-query attention.", least=1)
    num_query_groups: int | None = key(
        None, FIXED, "Key and value heads of `*` layers. Default: one per head.", least=1
    )
    kv_channels: int | None = key(
        None, FIXED, "Channels a head of `*` layers. Default: `hidden_size` / heads.", least=2
    )
    add_qkv_bias: bool = key(False, FIXED, "Biases on the queries, keys and values of `*` layers.")
    qk_layernorm: bool = key(False, FIXED, "A norm of each query and key head of `*` layers, before RoPE.")
    qk_layernorm_across_heads: bool = key(
        False, FIXED, "That norm takes all heads together, with a scale for each channel."
    )
    attention_output_gate: bool = key(False, FIXED, "A sigmoid gate on each output channel of `*` layers.")
    attention_multiplier: float | None = key(
        None, FIXED, "Multiplies the scores of `*` layers. Default: one over the root of a head's channels.", above=0
    )
    attention_windows: list[int] = key(
        [],
        FIXED,
        "Tokens that a query sees, itself included: one value, or one for each `*` in the pattern. 0 is all.",
        least=0,
    )
    q_lora_rank: int | None = key(None, FIXED, "Rank of MLA's query latent; null projects queries directly.", least=1)
    kv_lora_rank: int = key(128, FIXED, "Rank of MLA's key and value latent.", least=1)
    qk_head_dim: int = key(32, FIXED, "MLA key channels per head that carry no position.", least=1)
    qk_pos_emb_head_dim: int = key(32, FIXED, "MLA key channels that RoPE rotates, shared by all heads.", least=2)
    v_head_dim: int = key(64, FIXED, "MLA value channels per head.", least=1)
    mla_output_gate: bool = key(False, FIXED, "One sigmoid gate per head before MLA's output projection.")
    mla_second_latent_norm: bool = key(False, FIXED, "Each of MLA's latents passes through two norms in a row.")
    mla_layernorm_epsilon: float = key(
        1e-6, FIXED, "Epsilon of MLA's latent norms; transformers fixes it at 1e-6.", above=0
    )
    rope_type: str = key("rope", FIXED, "Positions in MLA and `*` layers.", choices=("rope", "yarn", "llama3", "none"))
    rotary_base: float = key(500000.0, FIXED, "RoPE base.", above=1)
    rotary_percent: float = key(1.0, FIXED, "Share of a head of `*` layers that RoPE rotates, from its start.", above=0)
    rotary_scaling_factor: float = key(1.0, FIXED, "The context extension of `yarn` and `llama3`.", least=1)
    original_max_position_embeddings: int = key(4096, FIXED, "The context that they extend.", least=1)
    low_freq_factor: float = key(1.0, FIXED, "`llama3` fully scales channels with fewer turns than this.", above=0)
    high_freq_factor: float = key(4.0, FIXED, "`llama3` leaves channels with more turns than this unscaled.", above=0)
    beta_fast: float = key(32.0, FIXED, "YaRN leaves channels with more turns than this unscaled.", above=0)
    beta_slow: float = key(1.0, FIXED, "YaRN fully scales channels with fewer turns than this.", above=0)
    mscale: float = key(1.0, FIXED, "YaRN's magnitude correction of the rotated channels.", above=0)
    mscale_all_dim: float = key(0.0, FIXED, "YaRN's magnitude correction of all MLA channels; 0 is none.", least=0)

    num_experts: int = key(8, FIXED, "Routed experts of an `E` layer.", least=2)
    moe_ffn_hidden_size: int = key(1024, FIXED, "Width of a routed expert.", least=1)
    moe_shared_expert_intermediate_size: int | None = key(None, FIXED, "Width of the shared expert, if any.", least=1)
    moe_shared_expert_gate: bool = key(False, FIXED, "One sigmoid gate a token on the shared expert.")
    moe_latent_size: int | None = key(
        None, FIXED, "A narrower width in which the routed experts work, if any.", least=1
    )
    moe_router_topk: int = key(2, FIXED, "Experts per token. Their scores are renormalised.", least=2)
    moe_router_score_function: str = key(
        "sigmoid",
        FIXED,
        "`softmax` has no expert bias, and needs the auxiliary loss for balance.",
        choices=("sigmoid", "softmax"),
    )
    moe_router_pre_softmax: bool = key(False, FIXED, "The softmax is over all experts, and is not renormalised.")
    moe_router_num_groups: int = key(1, FIXED, "Groups of experts for group-limited routing.", least=1)
    moe_router_group_topk: int = key(
        1,
        FIXED,
        "Groups that a token may use, ranked by the sum of their best `moe_router_topk` / this scores.",
        least=1,
    )
    moe_router_topk_scaling_factor: float = key(1.0, FIXED, "Multiplies the routing weights.", above=0)
    moe_router_bias_update_rate: float = key(1e-3, RESUME, "Step of the expert bias that balances the load.", least=0)
    moe_aux_loss_coeff: float = key(0.0, RESUME, "Weight of the per-sample auxiliary loss.", least=0)
    moe_swiglu_limits: list[float] = key(
        [],
        FIXED,
        "SwiGLU limit of the routed experts: one value, or one for each `E` in the pattern. 0 is none.",
        least=0,
    )
    moe_shared_swiglu_limits: list[float] = key([], FIXED, "The same for the shared expert.", least=0)
    mtp_loss_scaling_factor: float = key(0.1, RESUME, "Weight of the mean multi-token prediction loss.", least=0)

    def with_settings(self, **settings: Any) -> Self:
        """A copy. Unlike `dataclasses.replace`, it keeps the options of registered mixers."""
        changed = copy.copy(self)
        vars(changed).update(settings)
        return changed

    @property
    def has_layer_norms(self) -> bool:
        return self.normalization == "LayerNorm"

    @property
    def has_linear_layer_norms(self) -> bool:
        return (self.linear_normalization or self.normalization) == "LayerNorm"

    @property
    def mup_ratio(self) -> float:
        """The width over muP's base width, or 1 without muP."""
        return self.hidden_size / (self.mup_base_hidden_size or self.hidden_size)

    @property
    def mamba_width(self) -> int:
        """Mamba2's inner width."""
        heads = self.mamba_num_heads
        return heads * self.mamba_head_dim if heads else self.mamba_expand * self.hidden_size

    @property
    def rotates(self) -> bool:
        """Whether any layer of the trunk applies RoPE."""
        return bool(set(self.pattern.trunk) & {"+", "*"}) and self.rope_type != "none"

    @property
    def pattern(self) -> Pattern:
        return Pattern.parse(self.hybrid_layer_pattern)
