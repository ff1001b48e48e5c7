"""A hybrid language model that stacks its layers in any order. It needs only torch and transformers.

`hybrid_layer_pattern` has one symbol for each residual sublayer: K Kimi Delta Attention, G Gated DeltaNet,
M Mamba2, + latent attention, * grouped-query attention, - MLP, E mixture of experts.
"""

import copy
from collections.abc import Callable
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bailing_hybrid import modeling_bailing_hybrid as ling
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama import modeling_llama as llama
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.olmo_hybrid import modeling_olmo_hybrid as olmo
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.utils import can_return_tuple
from transformers.utils.versions import require_version

# Earlier layers take their cache under another name, and would pass over it in silence.
require_version("transformers>=5.27")

_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "rotary_percent"), 1.0),
    **dict.fromkeys(("squared_relu", "layernorm_zero_centered_gamma", "post_norm_attention_blocks")),
    **dict.fromkeys(("linear_allow_neg_eigval", "linear_layernorm_epsilon", "mamba_num_heads")),
    **dict.fromkeys(("add_qkv_bias", "qk_layernorm", "qk_layernorm_across_heads", "attention_output_gate")),
    **dict.fromkeys(("attention_multiplier", "attention_windows")),
    **dict.fromkeys(("moe_shared_expert_gate", "moe_latent_size", "moe_router_pre_softmax")),
    **dict.fromkeys(("num_learned_positions", "mla_second_latent_norm", "mamba_layernorm_epsilon")),
    "linear_normalization": None,
    "moe_router_score_function": "sigmoid",
    "normalization": "RMSNorm",
    "mamba_pre_norm": True,
}
"""What holds where `settings` says nothing."""
_LATENT_EPSILON = 1e-6
"""Of MLA's norms, as in transformers. The export has scaled the weights to it."""


def _settings(config: "PrimusHybridConfig") -> SimpleNamespace:
    return SimpleNamespace(**_OPTIONS | config.settings)


def _windows(settings: dict) -> list[int]:
    """For each sublayer, the tokens that a query sees, or 0 for all."""
    pattern, given = settings.get("hybrid_layer_pattern", ""), settings.get("attention_windows") or [0]
    return [given[pattern[:at].count("*") % len(given)] * (symbol == "*") for at, symbol in enumerate(pattern)]


class PrimusHybridConfig(PreTrainedConfig):
    """`settings` is the `model` section of the training config, and `derived` holds values that follow from it."""

    model_type = "primus_hybrid"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(self, settings: dict | None = None, derived: dict | None = None, **kwargs: Any) -> None:
        self.settings, self.derived = settings or {}, derived or {}
        # The cache has one entry for each mixer. Those with a window keep as many tokens as the widest one sees.
        windows = _windows(self.settings)
        kwargs["layer_types"] = [
            "sliding_attention" if window else "full_attention" if symbol in "+*" else "linear_attention"
            for symbol, window in zip(self.settings.get("hybrid_layer_pattern", ""), windows, strict=True)
            if symbol not in "-E"
        ]
        kwargs["num_hidden_layers"] = len(kwargs["layer_types"])
        if any(windows):
            kwargs["sliding_window"] = max(windows)
        super().__init__(**kwargs)


def _layer_config(config: PrimusHybridConfig, symbol: str) -> Any:
    """The config that the borrowed class of this mixer expects."""
    s = _settings(config)
    common: dict[str, Any] = {"hidden_size": s.hidden_size, "num_hidden_layers": config.num_hidden_layers}
    attention: dict[str, Any] = common | {
        "num_attention_heads": s.num_attention_heads,
        "max_position_embeddings": s.max_position_embeddings,
        "rope_parameters": dict(config.derived["rope_parameters"]),
        "attn_implementation": config._attn_implementation,
    }
    if symbol == "G":
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        sizes = {f"linear_{name}": config.settings[f"linear_{name}"] for name in names}
        return qwen.Qwen3_5TextConfig(**common, **sizes, rms_norm_eps=s.linear_layernorm_epsilon or s.layernorm_epsilon)
    if symbol == "M":
        heads = s.mamba_num_heads or s.mamba_expand * s.hidden_size // s.mamba_head_dim
        inner = mamba2.Mamba2Config(
            **common | {"hidden_size": heads * s.mamba_head_dim},
            layer_norm_epsilon=s.mamba_layernorm_epsilon or s.layernorm_epsilon,
            expand=1,
            num_heads=heads,
            head_dim=s.mamba_head_dim,
            state_size=s.mamba_state_dim,
            n_groups=s.mamba_num_groups,
            conv_kernel=s.linear_conv_kernel_dim,
            chunk_size=64,
        )
        # That config admits only a whole multiple of the stream's width.
        widths = {"hidden_size": s.hidden_size, "expand": Fraction(inner.hidden_size, s.hidden_size)}
        return SimpleNamespace(**vars(inner) | widths, layer_types=inner.layer_types)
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
    rotated = int((s.kv_channels or s.hidden_size // s.num_attention_heads) * s.rotary_percent)
    return llama.LlamaConfig(**attention | {"hidden_size": rotated * s.num_attention_heads})


class RMSNorm(llama.LlamaRMSNorm):
    """Its scale may be in fp32 while the model is not."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states).to(hidden_states.dtype)


class LayerNorm(nn.LayerNorm):
    """It works in fp32, whatever the types of its scale and its input."""

    def forward(self, x: Tensor) -> Tensor:
        scale, bias = self.weight.float(), self.bias.float()
        return nn.functional.layer_norm(x.float(), self.normalized_shape, scale, bias, self.eps).to(x.dtype)


class GatedLayerNorm(LayerNorm):
    def __init__(self, s: SimpleNamespace, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__(s.linear_value_head_dim, s.linear_layernorm_epsilon or s.layernorm_epsilon)
        self.activation = activation

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        return (super().forward(x.float()) * self.activation(gate.float())).to(x.dtype)


def _norm(s: SimpleNamespace, size: int, epsilon: float | None = None) -> LayerNorm | RMSNorm:
    kind = LayerNorm if s.normalization == "LayerNorm" else RMSNorm
    return kind(size, epsilon or s.layernorm_epsilon)


def _latent_norm(s: SimpleNamespace, rank: int) -> nn.Module:
    first = _norm(s, rank, _LATENT_EPSILON)
    return nn.Sequential(first, _norm(s, rank, _LATENT_EPSILON)) if s.mla_second_latent_norm else first


def _replace_norms(s: SimpleNamespace, symbol: str, mixer: nn.Module) -> None:
    """The classes and norms that we borrow have one RMSNorm in each place."""
    is_layer_norm = ((s.linear_normalization if symbol in "KG" else None) or s.normalization) == "LayerNorm"
    if symbol == "K" and is_layer_norm:
        mixer.o_norm = GatedLayerNorm(s, torch.sigmoid)
    if symbol == "G" and is_layer_norm:
        mixer.norm = GatedLayerNorm(s, nn.functional.silu)
    if symbol == "+" and (is_layer_norm or s.mla_second_latent_norm):
        mixer.kv_a_layernorm = _latent_norm(s, s.kv_lora_rank)
        if s.q_lora_rank:
            mixer.q_a_layernorm = _latent_norm(s, s.q_lora_rank)


class ForgetGate(nn.Module):
    """KDA's log-decay, in fp32: [batch, tokens, value heads, key channels]."""

    def __init__(self, s: SimpleNamespace) -> None:
        super().__init__()
        heads, rank = s.linear_num_value_heads, s.linear_value_head_dim
        width = heads * s.linear_key_head_dim
        self.low_rank, self.lower_bound = s.kda_two_stage_gates, s.kda_lower_bound if s.kda_safe_gate else None
        if self.low_rank:
            self.f_a_proj = nn.Linear(s.hidden_size, rank, bias=False)
            self.f_b_proj = nn.Linear(rank, width, bias=False)
        else:
            self.f_proj = nn.Linear(s.hidden_size, width, bias=False)
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.zeros(width))

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.f_b_proj(self.f_a_proj(hidden)) if self.low_rank else self.f_proj(hidden)
        step = (projected.float() + self.dt_bias).unflatten(-1, (len(self.A_log), -1))
        rate = self.A_log.float().exp()[:, None]
        if self.lower_bound is None:
            return -rate * nn.functional.softplus(step)
        return self.lower_bound * torch.sigmoid(rate * step)


class KimiDeltaAttention(nn.Module):
    """KDA of any shape. Its convolution and scans are transformers', which take FLA's kernels on a GPU."""

    def __init__(self, config: PrimusHybridConfig, layer_idx: int) -> None:
        super().__init__()
        s = _settings(config)
        self.layer_idx, self.low_rank = layer_idx, s.kda_two_stage_gates
        self.heads, self.key_heads = s.linear_num_value_heads, s.linear_num_key_heads
        self.largest_beta = 2 if s.linear_allow_neg_eigval else 1
        keys, values = self.key_heads * s.linear_key_head_dim, self.heads * s.linear_value_head_dim
        self.widths = [keys, keys, values]
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(s.hidden_size, width, bias=False) for width in self.widths)
        channels = sum(self.widths)
        self.conv1d = nn.Conv1d(
            channels, channels, s.linear_conv_kernel_dim, groups=channels, bias=False, dtype=torch.float32
        )
        self.forget_gate = ForgetGate(s)
        self.b_proj = nn.Linear(s.hidden_size, self.heads, bias=False)
        if self.low_rank:
            self.g_a_proj = nn.Linear(s.hidden_size, s.linear_value_head_dim, bias=False)
            self.g_b_proj = nn.Linear(s.linear_value_head_dim, values, bias=s.kda_gate_bias)
        else:
            self.g_proj = nn.Linear(s.hidden_size, values, bias=s.kda_gate_bias)
        epsilon = s.linear_layernorm_epsilon or s.layernorm_epsilon
        self.o_norm = ling.BailingHybridRMSNormGated(s.linear_value_head_dim, epsilon)
        self.o_proj = nn.Linear(values, s.hidden_size, bias=False)

    def _scan(self, inputs: list[Tensor], state: Tensor | None, cache: Cache | None) -> Tensor:
        """`inputs` are q, k, v, the log-decay and beta."""
        tokens = inputs[0].shape[1]
        # Assisted generation may take back the last tokens, so the cache then wants the state after each.
        singles = 0 if cache is None else min(cache.get_recurrent_states_to_keep(self.layer_idx), tokens)
        lengths = [length for length in (tokens - singles, *[1] * singles) if length]
        outputs: list[Tensor] = []
        states: Any = []
        for length, *part in zip(lengths, *(x.split(lengths, 1) for x in inputs), strict=True):
            q, k, v, decay, beta = part
            is_step = length == 1 and state is not None
            scan = ling.recurrent_kimi_delta_attention if is_step else ling.chunk_kimi_delta_attention
            options = {"output_final_state": cache is not None, "use_qk_l2norm_in_kernel": True}
            output, state = scan(q, k, v, g=decay, beta=beta, initial_state=state, **options)
            outputs.append(output)
            states.append(state)
        if cache is not None:
            cache.update_recurrent_state(states, self.layer_idx)
        return torch.cat(outputs, 1)

    @force_accelerate_hooks("conv1d")
    def forward(self, hidden: Tensor, cache: Cache | None, attention_mask: Tensor | None) -> Tensor:
        hidden = ling.apply_mask_to_padding_states(hidden, attention_mask)
        # Read first: once the convolution has written to a new cache, that counts as holding a state.
        state = None if cache is None else cache.get_recurrent_state(self.layer_idx, state_idx=0)
        qkv = torch.cat([self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)], -1)
        qkv = ling.causal_conv1d_forward(self.conv1d, qkv.mT, cache, self.layer_idx, activation="silu").mT
        q, k, v = qkv.split(self.widths, -1)
        q, k = (x.unflatten(-1, (self.key_heads, -1)) for x in (q, k))
        q, k = (x.repeat_interleave(self.heads // self.key_heads, 2) for x in (q, k))
        beta = self.largest_beta * self.b_proj(hidden).float().sigmoid()
        output = self._scan([q, k, v.unflatten(-1, (self.heads, -1)), self.forget_gate(hidden), beta], state, cache)
        gate = self.g_b_proj(self.g_a_proj(hidden)) if self.low_rank else self.g_proj(hidden)
        return self.o_proj(self.o_norm(output, gate.view_as(output)).flatten(2))


class DoubledBetaDeltaNet(qwen.Qwen3_5GatedDeltaNet):
    """Qwen's weights under OLMo's forward pass, in which beta goes up to 2."""

    allow_neg_eigval = True
    forward = olmo.OlmoHybridGatedDeltaNet.forward
    # That pass joins three projections, of which the first already holds all.
    q_proj = property(lambda self: self.in_proj_qkv)
    k_proj = v_proj = staticmethod(lambda hidden: hidden[..., :0])
    a_proj = property(lambda self: self.in_proj_a)
    b_proj = property(lambda self: self.in_proj_b)
    g_proj = property(lambda self: self.in_proj_z)
    o_norm = property(lambda self: self.norm)
    o_proj = property(lambda self: self.out_proj)


class Attention(nn.Module):
    is_causal = True

    def __init__(self, config: PrimusHybridConfig, layer_idx: int) -> None:
        super().__init__()
        s = _settings(config)
        heads, groups = s.num_attention_heads, s.num_query_groups or s.num_attention_heads
        self.config, self.layer_idx, self.num_key_value_groups = config, layer_idx, heads // groups
        self.head_dim = size = s.kv_channels or s.hidden_size // heads
        self.scaling = s.attention_multiplier or size**-0.5
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(s.hidden_size, count * size, bias=bool(s.add_qkv_bias)) for count in (heads, groups, groups)
        )
        self.q_norm, self.k_norm = (
            _norm(s, size * (count if s.qk_layernorm_across_heads else 1)) if s.qk_layernorm else None
            for count in (heads, groups)
        )
        self.g_proj = nn.Linear(s.hidden_size, heads * size, bias=False) if s.attention_output_gate else None
        self.o_proj = nn.Linear(heads * size, s.hidden_size, bias=False)

    def _heads(self, x: Tensor, norm: LayerNorm | RMSNorm | None = None) -> Tensor:
        if norm is not None:
            x = norm(x.unflatten(-1, (-1, len(norm.weight)))).flatten(2)
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def forward(
        self, hidden: Tensor, cache: Cache | None, attention_mask: Tensor | None, position_embeddings: Any
    ) -> tuple[Tensor, None]:
        q, k = self._heads(self.q_proj(hidden), self.q_norm), self._heads(self.k_proj(hidden), self.k_norm)
        v, rotated = self._heads(self.v_proj(hidden)), position_embeddings[0].shape[-1]
        firsts = llama.apply_rotary_pos_emb(q[..., :rotated], k[..., :rotated], *position_embeddings)
        q, k = (torch.cat([first, x[..., rotated:]], -1) for first, x in zip(firsts, (q, k), strict=True))
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, llama.eager_attention_forward)
        output = attend(self, q, k, v, attention_mask, dropout=0.0, scaling=self.scaling)[0].flatten(2)
        return self.o_proj(output if self.g_proj is None else output * self.g_proj(hidden).sigmoid()), None


class SquaredReluMLP(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(hidden, width, bias=False), nn.Linear(width, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(x).relu().square())


def _mlp(s: SimpleNamespace, hidden: int, width: int, limit: float = 0) -> nn.Module:
    if s.squared_relu:
        return SquaredReluMLP(hidden, width)
    sizes = SimpleNamespace(hidden_size=hidden, hidden_act="silu", swiglu_limits_shared=[limit])
    return ling.BailingHybridMLP(sizes, intermediate_size=width, layer_idx=0)


class Router(nn.Module):
    """Chooses as Megatron does. It multiplies in fp32 and is no `nn.Linear`, so adapters and quantisers leave it."""

    def __init__(self, s: SimpleNamespace) -> None:
        super().__init__()
        self.settings, self.weight = s, nn.Parameter(0.02 * torch.randn(s.num_experts, s.hidden_size))
        if s.moe_router_score_function == "sigmoid":
            self.expert_bias = nn.Buffer(torch.zeros(s.num_experts))

    def _within_groups(self, scores: Tensor) -> Tensor:
        s = self.settings
        groups = (scores + self.expert_bias).unflatten(-1, (s.moe_router_num_groups, -1))
        ranking = groups.topk(s.moe_router_topk // s.moe_router_group_topk).values.sum(-1)
        unused = torch.ones_like(ranking, dtype=torch.bool).scatter(1, ranking.topk(s.moe_router_group_topk)[1], False)
        return groups.masked_fill(unused[..., None], -torch.inf).flatten(1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        s = self.settings
        with torch.autocast(tokens.device.type, enabled=False):
            logits = nn.functional.linear(tokens.float(), self.weight.float())
        is_softmax = s.moe_router_score_function == "softmax"
        scores = logits.softmax(-1) if is_softmax else logits.sigmoid()
        chosen = (logits if is_softmax else self._within_groups(scores)).topk(s.moe_router_topk).indices
        weights = scores.gather(1, chosen)
        weights = weights if s.moe_router_pre_softmax else weights / weights.sum(-1, keepdim=True)
        return chosen, s.moe_router_topk_scaling_factor * weights


class Experts(nn.Module):
    def __init__(self, config: PrimusHybridConfig, index: int) -> None:
        super().__init__()
        s = _settings(config)
        hidden, latent, width = s.hidden_size, s.moe_latent_size, s.moe_shared_expert_intermediate_size
        limit, shared_limit = (config.derived[name][index] for name in ("swiglu_limits", "shared_swiglu_limits"))
        self.gate = Router(s)
        experts = (_mlp(s, latent or hidden, s.moe_ffn_hidden_size, limit) for _ in range(s.num_experts))
        self.experts = nn.ModuleList(experts)
        self.shared_experts = _mlp(s, hidden, width, shared_limit) if width else None
        self.shared_gate = nn.Linear(hidden, 1, bias=False) if s.moe_shared_expert_gate else None
        self.latent_down_proj = nn.Linear(hidden, latent, bias=False) if latent else nn.Identity()
        self.latent_up_proj = nn.Linear(latent, hidden, bias=False) if latent else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        (chosen, weights), inputs = self.gate(tokens), self.latent_down_proj(tokens)
        output = torch.zeros_like(inputs)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            weighted = self.experts[expert](inputs[rows]) * weights[rows, slots, None]
            output = output.index_add(0, rows, weighted.to(output.dtype))
        output = self.latent_up_proj(output)
        if self.shared_experts is not None:
            gate = 1 if self.shared_gate is None else self.shared_gate(tokens).sigmoid()
            output = output + gate * self.shared_experts(tokens)
        return output.view_as(hidden)


class PackedDocuments:
    """The documents of a padding-free batch, as rows of their own, so that no mixer carries one into the next.

    Documents of about the same length share a batch. What fills a row comes after its end, where a causal mixer does
    not look, and is less than half of it.
    """

    def __init__(self, tokens: Tensor, starts: Tensor) -> None:
        """`tokens` are places in the flattened batch, and `starts` says which of them begin a document."""
        firsts = starts.nonzero()[:, 0]
        lengths = firsts.diff(append=firsts.new_tensor([len(tokens)]))
        buckets = lengths.float().log2().ceil()
        self.rows: list[Tensor] = []
        is_token = []
        for bucket in buckets.unique():
            first, length = (x[buckets == bucket, None] for x in (firsts, lengths))
            offsets = torch.arange(int(length.max()), device=tokens.device)
            self.rows.append(tokens[first + torch.minimum(offsets, length - 1)])
            is_token.append((offsets < length).flatten())
        self.kept = torch.cat(is_token).nonzero()[:, 0]
        self.places = torch.cat([rows.flatten() for rows in self.rows])[self.kept]

    @classmethod
    def find(
        cls, hidden: Tensor, mask: Any, position_ids: Tensor | None, seq_idx: Tensor | None, cu_seq_lens: Tensor | None
    ) -> "PackedDocuments | None":
        """None if no row holds more than one document."""
        batch, length = hidden.shape[:2]
        if length == 1 or (position_ids is None and seq_idx is None and cu_seq_lens is None):
            return None
        tokens = torch.arange(batch * length, device=hidden.device)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            tokens = tokens[mask[:, -length:].flatten().to(tokens.device, torch.bool)]

        def steps(values: Tensor) -> Tensor:
            return values.to(tokens.device).expand(batch, length).flatten()[tokens].diff()

        new_row = (tokens // length).diff() != 0
        new_document = new_row.clone()
        if position_ids is not None:
            # Positions may or may not count the padding between two tokens.
            new_document |= (steps(position_ids) < 1) | (steps(position_ids) > tokens.diff())
        if seq_idx is not None:
            new_document |= steps(seq_idx) != 0
        if cu_seq_lens is not None:
            counts = torch.arange(len(tokens), device=tokens.device)[1:]
            new_document |= torch.isin(counts, cu_seq_lens.to(counts))
        if torch.equal(new_document, new_row):
            return None
        return cls(tokens, nn.functional.pad(new_document, (1, 0), value=True))

    def split(self, x: Tensor) -> list[Tensor]:
        return [x.flatten(0, 1)[rows.to(x.device)] for rows in self.rows]

    def join(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        """Padding gets zeros."""
        tokens = torch.cat([part.flatten(0, 1) for part in parts])
        kept, places = self.kept.to(tokens.device), self.places.to(tokens.device)
        return tokens.new_zeros(shape).flatten(0, 1).index_copy(0, places, tokens[kept]).view(shape)


class Sublayer(GradientCheckpointingLayer):
    def __init__(self, config: PrimusHybridConfig, index: int) -> None:
        super().__init__()
        s = _settings(config)
        before, self.symbol = s.hybrid_layer_pattern[:index], s.hybrid_layer_pattern[index]
        self.post_norm = s.post_norm_attention_blocks and (before[-1:] if self.symbol in "-E" else self.symbol) == "*"
        self.multiplier, self.window = s.residual_multiplier, _windows(config.settings)[index]
        self.cache_index = sum(symbol not in "-E" for symbol in before)
        self.norm = _norm(s, s.hidden_size) if self.symbol != "M" or s.mamba_pre_norm else nn.Identity()
        self.module: Any
        if self.symbol in "-E":
            self.module = _mlp(s, s.hidden_size, s.ffn_hidden_size) if self.symbol == "-" else Experts(config, index)
            return
        mixer = {
            "K": KimiDeltaAttention,
            "G": DoubledBetaDeltaNet if s.linear_allow_neg_eigval else qwen.Qwen3_5GatedDeltaNet,
            "M": mamba2.Mamba2Mixer,
            "+": ling.BailingHybridAttention if s.mla_output_gate else deepseek.DeepseekV3Attention,
            "*": Attention,
        }[self.symbol]
        self.module = mixer(config if self.symbol in "K*" else _layer_config(config, self.symbol), self.cache_index)
        _replace_norms(s, self.symbol, self.module)

    def _branch(self, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        output = self.module(hidden, **inputs)
        return output[0] if self.symbol in "+*" else output

    def forward(self, hidden: Tensor, documents: PackedDocuments | None = None, **inputs: Any) -> Tensor:
        """With `documents`, `inputs["batches"]` has the mixer's inputs for each of their batches."""
        if self.symbol == "M":
            # Its fused training kernel reads the weight of `out_proj`, and would pass over an adapter there.
            self.module.training = self.training and type(self.module.out_proj) is nn.Linear
        x = hidden if self.post_norm else self.norm(hidden)
        if documents is None:
            output = self._branch(x, inputs)
        else:
            output = documents.join(list(map(self._branch, documents.split(x), inputs["batches"])), x.shape)
        return hidden + (self.norm(output) if self.post_norm else output) * self.multiplier


class PrimusHybridPreTrainedModel(PreTrainedModel):
    config_class = PrimusHybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Sublayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["expert_bias", "dt_bias", "A_log"]  # noqa: RUF012
    _supports_sdpa = True


class PrimusHybridModel(PrimusHybridPreTrainedModel):
    _keys_to_ignore_on_load_unexpected = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config: PrimusHybridConfig) -> None:
        super().__init__(config)
        s = _settings(config)
        pattern, self.multiplier = s.hybrid_layer_pattern, s.embedding_multiplier
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        positions = s.num_learned_positions
        self.embed_positions = nn.Embedding(positions, config.hidden_size) if positions else None
        self.layers: Any = nn.ModuleList(Sublayer(config, index) for index in range(len(pattern)))
        self.norm = _norm(s, config.hidden_size)
        self.rotary = nn.ModuleDict(
            {symbol: llama.LlamaRotaryEmbedding(_layer_config(config, symbol)) for symbol in "+*" if symbol in pattern}
        )
        if s.layernorm_zero_centered_gamma:
            norms = r"(?:^|model\.|\d\.|[qk]_)norm\.(?:weight|bias)"  # Of the stream, of queries and of keys.
            self._keep_in_fp32_modules_strict = [*self._keep_in_fp32_modules_strict, norms]
        self.post_init()

    def _tokens_before(self, cache: Cache | None, new: int) -> int:
        """Of each row. A cache counts them only for attention, so one without any is given a counter."""
        if cache is None:
            return 0
        for layer in self.layers:
            if layer.symbol in "+*":
                return cache.get_seq_length(layer.cache_index)
        before = vars(cache).get("tokens_seen", 0) if cache.has_previous_state() else 0
        vars(cache)["tokens_seen"] = before + new
        return before

    def _positions(
        self, hidden: Tensor, mask: Any, given: Tensor | None, cache: Cache | None, documents: PackedDocuments | None
    ) -> Tensor:
        """Each token's place in its document. Padding takes none."""
        if documents is not None:
            places = [torch.ones_like(rows).cumsum(1) - 1 for rows in documents.rows]
            return documents.join(places, hidden.shape[:2])
        length = hidden.shape[1]
        before = self._tokens_before(cache, length)
        if given is not None:
            return given
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return (mask.long().cumsum(1) - 1).clamp(min=0)[:, -length:]
        return torch.arange(before, before + length, device=hidden.device)[None]

    def _learned(self, table: nn.Embedding, positions: Tensor) -> Tensor:
        needed, rows = int(positions.max()) + 1, table.num_embeddings
        if needed > rows:
            raise ValueError(f"This text needs {needed} positions, but the model has num_learned_positions={rows}.")
        return table(positions)

    def _layer_inputs(self, layer: Sublayer, position_ids: Tensor | None, masks: dict[str, Any]) -> dict[str, Any]:
        if layer.symbol in "-E":
            return {}
        cache, hidden, config = masks["cache"], masks["inputs_embeds"], self.config
        if layer.symbol in "KGM":
            return {"cache": cache, "attention_mask": masking_utils.create_recurrent_attention_mask(config, **masks)}
        if position_ids is None:
            seen = 0 if cache is None else cache.get_seq_length(layer.cache_index)
            position_ids = torch.arange(seen, seen + hidden.shape[1], device=hidden.device)[None]
        create = masking_utils.create_causal_mask
        if layer.window:
            create, config = masking_utils.create_sliding_window_causal_mask, copy.copy(config)
            config.sliding_window = layer.window
        mask = create(config=config, **masks, layer_idx=layer.cache_index)
        rotation = self.rotary[layer.symbol](hidden, position_ids)
        return {"cache": cache, "attention_mask": mask, "position_embeddings": rotation}

    def _packed_inputs(
        self, layer: Sublayer, hidden: Tensor, position_ids: Tensor | None, documents: PackedDocuments
    ) -> dict[str, Any]:
        if layer.symbol in "-E":
            return {}
        batches = []
        for rows in documents.rows:
            positions = None if position_ids is None else position_ids.expand(hidden.shape[:2]).flatten()[rows]
            # Masks and rotations take only the shape, the type and the device from this.
            embeds = hidden.new_empty(*rows.shape, 0)
            masks = {"inputs_embeds": embeds, "attention_mask": None, "cache": None}
            batches.append(self._layer_inputs(layer, positions, masks))
        return {"documents": documents, "batches": batches}

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """The hidden states are the embedding, the stream before each later mixer, and the final norm's output.

        A row may hold several documents, which do not see each other and leave no cache. `seq_idx` or `cu_seq_lens_q`
        mark them, or, as elsewhere in transformers, any jump in `position_ids`.
        """
        hidden = (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds) * self.multiplier
        cache = kwargs.pop("past_key_values", cache)
        if isinstance(attention_mask, dict):
            raise ValueError("This model takes no static cache, and no attention_mask for each type of layer.")
        boundaries = position_ids, kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")
        documents = PackedDocuments.find(hidden, attention_mask, *boundaries)
        # Layers of one kind share their inputs, which are made before any of them moves the cache on.
        kinds = {(layer.symbol, layer.window): layer for layer in self.layers}
        if documents is None:
            if cache is None and (not self.training if use_cache is None else use_cache):
                cache = DynamicCache(config=self.config)
            masks = {"inputs_embeds": hidden, "attention_mask": attention_mask, "cache": cache}
            inputs = {kind: self._layer_inputs(layer, position_ids, masks) for kind, layer in kinds.items()}
        elif cache is None and (attention_mask is None or attention_mask.ndim == 2):
            inputs = {kind: self._packed_inputs(kinds[kind], hidden, position_ids, documents) for kind in kinds}
        else:
            raise ValueError("A row with several documents takes no cache, and only an attention_mask of padding.")
        if self.embed_positions is not None:
            positions = self._positions(hidden, attention_mask, position_ids, cache, documents)
            hidden = hidden + self._learned(self.embed_positions, positions).to(hidden.device)
        wanted = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states = [hidden]
        for layer in self.layers:
            if wanted and layer.symbol not in "-E" and layer.cache_index:
                states.append(hidden)
            hidden = layer(hidden, **inputs[layer.symbol, layer.window])
        hidden = self.norm(hidden)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden, cache=cache, hidden_states=(*states, hidden) if wanted else None
        )


class PrimusHybridForCausalLM(PrimusHybridPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: PrimusHybridConfig) -> None:
        super().__init__(config)
        self.model, self.divisor = PrimusHybridModel(config), _settings(config).logits_scaling
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache
        output = self.model(*inputs, **kwargs, return_dict=True)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(output.last_hidden_state[:, kept] / self.divisor)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=output.cache, hidden_states=output.hidden_states)
