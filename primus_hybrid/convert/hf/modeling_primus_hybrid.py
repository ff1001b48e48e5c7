"""A hybrid language model that stacks transformers' own layers in any order. It needs only torch and transformers.

`hybrid_layer_pattern` has one symbol for each pre-norm residual sublayer: K Kimi Delta Attention, G Gated DeltaNet,
M Mamba2, + latent attention, * grouped-query attention, - SwiGLU MLP, E mixture of experts.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask, create_recurrent_attention_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.bailing_hybrid import modeling_bailing_hybrid as ling
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama import modeling_llama as llama
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen


class PrimusHybridConfig(PreTrainedConfig):
    """`settings` is the `model` section of the training config, and `derived` holds values that follow from it."""

    model_type = "primus_hybrid"

    def __init__(self, settings: dict | None = None, derived: dict | None = None, **kwargs: Any) -> None:
        self.settings, self.derived = settings or {}, derived or {}
        # The cache has one entry for each mixer.
        mixers = [symbol for symbol in self.settings.get("hybrid_layer_pattern", "") if symbol not in "-E"]
        kwargs["layer_types"] = ["full_attention" if symbol in "+*" else "linear_attention" for symbol in mixers]
        kwargs["num_hidden_layers"] = len(mixers)
        super().__init__(**kwargs)


def _layer_config(config: PrimusHybridConfig, symbol: str) -> Any:
    """The config that the borrowed class of this mixer expects."""
    s = SimpleNamespace(**config.settings)
    common: dict[str, Any] = {"hidden_size": s.hidden_size, "num_hidden_layers": config.num_hidden_layers}
    attention: dict[str, Any] = common | {
        "num_attention_heads": s.num_attention_heads,
        "max_position_embeddings": s.max_position_embeddings,
        "rope_parameters": dict(config.derived["rope_parameters"]),
        "attn_implementation": config._attn_implementation,
    }
    if symbol == "K":
        return ling.BailingHybridConfig(
            **common,
            rms_norm_eps=s.layernorm_epsilon,
            num_attention_heads=s.linear_num_value_heads,
            head_dim=s.linear_value_head_dim,
            short_conv_kernel_size=s.linear_conv_kernel_dim,
            kda_safe_gate=s.kda_safe_gate,
            kda_lower_bound=s.kda_lower_bound,
        )
    if symbol == "G":
        sizes = {name: value for name, value in config.settings.items() if name.startswith("linear_")}
        return qwen.Qwen3_5TextConfig(**common, **sizes, rms_norm_eps=s.layernorm_epsilon)
    if symbol == "M":
        return mamba2.Mamba2Config(
            **common,
            layer_norm_epsilon=s.layernorm_epsilon,
            expand=s.mamba_expand,
            num_heads=s.mamba_expand * s.hidden_size // s.mamba_head_dim,
            head_dim=s.mamba_head_dim,
            state_size=s.mamba_state_dim,
            n_groups=s.mamba_num_groups,
            conv_kernel=s.linear_conv_kernel_dim,
            chunk_size=64,
        )
    if symbol == "+":
        return (ling.BailingHybridConfig if s.mla_output_gate else deepseek.DeepseekV3Config)(
            **attention,
            num_key_value_heads=s.num_attention_heads,
            q_lora_rank=s.q_lora_rank,
            kv_lora_rank=s.kv_lora_rank,
            qk_nope_head_dim=s.qk_head_dim,
            qk_rope_head_dim=s.qk_pos_emb_head_dim,
            v_head_dim=s.v_head_dim,
        )
    # Set afterwards, since Llama's config refuses a width that the heads do not divide.
    grouped = llama.LlamaConfig(**attention | {"hidden_size": 2 * s.num_attention_heads})
    grouped.hidden_size = s.hidden_size
    grouped.num_key_value_heads = s.num_query_groups or s.num_attention_heads
    grouped.head_dim = s.kv_channels or s.hidden_size // s.num_attention_heads
    return grouped


def _mlp(hidden: int, width: int, limit: float = 0) -> nn.Module:
    sizes = SimpleNamespace(hidden_size=hidden, hidden_act="silu", swiglu_limits_shared=[limit])
    return ling.BailingHybridMLP(sizes, intermediate_size=width, layer_idx=0)


class Experts(nn.Module):
    """Sigmoid routing with a selection bias. Groups are ranked as Megatron ranks them."""

    def __init__(self, config: PrimusHybridConfig, index: int) -> None:
        super().__init__()
        self.settings = s = SimpleNamespace(**config.settings)
        self.gate: Any = nn.Linear(s.hidden_size, s.num_experts, bias=False)
        self.gate.register_buffer("expert_bias", torch.zeros(s.num_experts))
        limit, shared_limit = (config.derived[name][index] for name in ("swiglu_limits", "shared_swiglu_limits"))
        self.experts = nn.ModuleList(_mlp(s.hidden_size, s.moe_ffn_hidden_size, limit) for _ in range(s.num_experts))
        width = s.moe_shared_expert_intermediate_size
        self.shared_experts = _mlp(s.hidden_size, width, shared_limit) if width else None

    def forward(self, hidden: Tensor) -> Tensor:
        s, tokens = self.settings, hidden.flatten(0, 1)
        scores = nn.functional.linear(tokens.float(), self.gate.weight.float()).sigmoid()
        groups = (scores + self.gate.expert_bias).unflatten(-1, (s.moe_router_num_groups, -1))
        ranking = groups.topk(s.moe_router_topk // s.moe_router_group_topk).values.sum(-1)
        unused = torch.ones_like(ranking, dtype=torch.bool).scatter(1, ranking.topk(s.moe_router_group_topk)[1], False)
        chosen = groups.masked_fill(unused[..., None], -torch.inf).flatten(1).topk(s.moe_router_topk).indices
        weights = scores.gather(1, chosen)
        weights = (s.moe_router_topk_scaling_factor * weights / weights.sum(-1, keepdim=True)).to(hidden.dtype)
        output = self.shared_experts(tokens) if self.shared_experts else torch.zeros_like(tokens)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            output = output.index_add(0, rows, self.experts[expert](tokens[rows]) * weights[rows, slots, None])
        return output.view_as(hidden)


class Sublayer(nn.Module):
    def __init__(self, config: PrimusHybridConfig, index: int) -> None:
        super().__init__()
        s = SimpleNamespace(**config.settings)
        self.symbol = s.hybrid_layer_pattern[index]
        self.norm = llama.LlamaRMSNorm(s.hidden_size, s.layernorm_epsilon)
        if self.symbol in "-E":
            self.module = _mlp(s.hidden_size, s.ffn_hidden_size) if self.symbol == "-" else Experts(config, index)
            return
        mixer = {
            "K": ling.BailingHybridDeltaAttention,
            "G": qwen.Qwen3_5GatedDeltaNet,
            "M": mamba2.Mamba2Mixer,
            "+": ling.BailingHybridAttention if s.mla_output_gate else deepseek.DeepseekV3Attention,
            "*": llama.LlamaAttention,
        }[self.symbol]
        cache_index = sum(symbol not in "-E" for symbol in s.hybrid_layer_pattern[:index])
        self.module = mixer(_layer_config(config, self.symbol), cache_index)
        if self.symbol == "K" and s.kda_gate_bias:
            self.module.g_proj = nn.Linear(s.hidden_size, s.linear_num_value_heads * s.linear_value_head_dim)

    def forward(self, hidden: Tensor, cache: Cache | None, inputs: dict[str, dict]) -> Tensor:
        if self.symbol in "-E":
            return hidden + self.module(self.norm(hidden))
        output = self.module(self.norm(hidden), cache=cache, **inputs[self.symbol])
        return hidden + (output[0] if self.symbol in "+*" else output)


class PrimusHybridForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = PrimusHybridConfig
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    _no_split_modules = ["Sublayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["expert_bias", "dt_bias", "A_log"]  # noqa: RUF012
    _supports_sdpa = True

    def __init__(self, config: PrimusHybridConfig) -> None:
        super().__init__(config)
        self.pattern = config.settings["hybrid_layer_pattern"]
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList(Sublayer(config, index) for index in range(len(self.pattern)))
        self.model.norm = llama.LlamaRMSNorm(config.hidden_size, config.settings["layernorm_epsilon"])
        self.rotary = nn.ModuleDict(
            {symbol: llama.LlamaRotaryEmbedding(_layer_config(config, symbol)) for symbol in {*self.pattern} & {*"+*"}}
        )
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        hidden = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.pop("past_key_values", cache)
        if cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        masks = {"config": self.config, "inputs_embeds": hidden, "attention_mask": attention_mask, "cache": cache}
        recurrent_mask = create_recurrent_attention_mask(**masks)
        inputs = {symbol: {"attention_mask": recurrent_mask} for symbol in "KGM"}
        for symbol, rotary in self.rotary.items():
            if position_ids is None:
                seen = 0 if cache is None else cache.get_seq_length()
                position_ids = torch.arange(seen, seen + hidden.shape[1], device=hidden.device)[None]
            inputs[symbol] = {
                "attention_mask": create_causal_mask(**masks, position_ids=position_ids),
                "position_embeddings": rotary(hidden, position_ids),
            }
        for layer in self.model.layers:
            hidden = layer(hidden, cache, inputs)
        logits = self.lm_head(self.model.norm(hidden[:, -logits_to_keep:]))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
