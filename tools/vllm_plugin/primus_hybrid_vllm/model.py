"""The stack of sublayers that `hybrid_layer_pattern` describes, as a model of vLLM's."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.sequence import IntermediateTensors
from vllm.v1.kv_cache_interface import MambaSpec

from primus_hybrid_vllm import loading
from primus_hybrid_vllm.attention import GroupedQueryAttention
from primus_hybrid_vllm.config import settings_of
from primus_hybrid_vllm.feed_forward import MLP, Experts
from primus_hybrid_vllm.kda import KimiDeltaAttention
from primus_hybrid_vllm.mla import LatentAttention
from primus_hybrid_vllm.norms import rms_norm
from primus_hybrid_vllm.recurrent import GatedDeltaNet, Mamba2
from primus_hybrid_vllm.rope import build_rope

RECURRENT: dict[str, Any] = {"K": KimiDeltaAttention, "G": GatedDeltaNet, "M": Mamba2}
Ropes = dict[str, nn.Module | None]
"""By symbol. Layers of one kind share a table."""


def _ropes(vllm_config: VllmConfig) -> Ropes:
    s, ropes = settings_of(vllm_config), {}
    if s.has("+"):
        ropes["+"] = build_rope(vllm_config, s.qk_pos_emb_head_dim, s.qk_pos_emb_head_dim, neox=False)
    if s.has("*"):
        rotated = int(s.attention_head_size * s.rotary_percent)
        ropes["*"] = build_rope(vllm_config, s.attention_head_size, rotated, neox=True)
    return ropes


def _build(vllm_config: VllmConfig, index: int, ropes: Ropes, prefix: str) -> Any:
    s = settings_of(vllm_config)
    match s.hybrid_layer_pattern[index]:
        case "+":
            return LatentAttention(vllm_config, ropes["+"], prefix)
        case "*":
            return GroupedQueryAttention(vllm_config, index, ropes["*"], prefix)
        case "-":
            return MLP(s, s.ffn_hidden_size, 0, prefix)
        case "E":
            return Experts(vllm_config, index, prefix)
        case symbol:
            return RECURRENT[symbol](vllm_config, prefix)


class Sublayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, ropes: Ropes, prefix: str) -> None:
        super().__init__()
        s = settings_of(vllm_config)
        before, symbol = s.hybrid_layer_pattern[:index], s.hybrid_layer_pattern[index]
        in_attention_block = symbol == "*" or (symbol in "-E" and before.endswith("*"))
        self.post_norm = s.post_norm_attention_blocks and in_attention_block
        self.takes_positions, self.multiplier = symbol in "+*", s.residual_multiplier
        self.norm = rms_norm(s, s.hidden_size) if symbol != "M" or s.mamba_pre_norm else nn.Identity()
        self.module = _build(vllm_config, index, ropes, f"{prefix}.module")

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        # A copy, because experts may overwrite their input.
        x = hidden.clone() if self.post_norm else self.norm(hidden)
        branch = self.module(x, positions) if self.takes_positions else self.module(x)
        # Not `add(..., alpha=)`: Inductor fuses that with the branch's last product, and drops alpha.
        return hidden + (self.norm(branch) if self.post_norm else branch) * self.multiplier

    def slots(self) -> loading.Slots:
        return loading.norm("norm", self.norm) | loading.prefixed("module", self.module.slots())


@support_torch_compile
class PrimusHybridModel(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        s, ropes = settings_of(vllm_config), _ropes(vllm_config)
        self.multiplier = s.embedding_multiplier
        self.embed_tokens = VocabParallelEmbedding(vllm_config.model_config.hf_config.vocab_size, s.hidden_size)
        self.layers: Any = nn.ModuleList(
            Sublayer(vllm_config, index, ropes, f"{prefix}.layers.{index}")
            for index in range(len(s.hybrid_layer_pattern))
        )
        self.norm = rms_norm(s, s.hidden_size)

    def forward(self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None = None) -> Tensor:
        hidden = (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds) * self.multiplier
        for layer in self.layers:
            hidden = layer(hidden, positions)
        return self.norm(hidden)


class PrimusHybridForCausalLM(nn.Module, HasInnerState, IsHybrid):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config, s = vllm_config.model_config.hf_config, settings_of(vllm_config)
        self.embedding_shape = (self.config.vocab_size, s.hidden_size)
        self.model = PrimusHybridModel(vllm_config=vllm_config, prefix=f"{prefix}.model" if prefix else "model")
        self.lm_head = ParallelLMHead(*self.embedding_shape)
        if self.config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(self.config.vocab_size, scale=1 / s.logits_scaling)
        self.has_weights = False

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        return self.model(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        slots = loading.norm("model.norm", self.model.norm)
        slots["model.embed_tokens.weight"] = loading.into(self.model.embed_tokens.weight, self.embedding_shape)
        if not self.config.tie_word_embeddings:
            slots["lm_head.weight"] = loading.into(self.lm_head.weight, self.embedding_shape)
        for index, layer in enumerate(self.model.layers):
            slots |= loading.prefixed(f"model.layers.{index}", layer.slots())
        # A trainer that serves its own model sends later weights a few at a time.
        loading.load(slots, weights, needs_all=not self.has_weights)
        self.has_weights = True

    @classmethod
    def get_mamba_specs_from_config(cls, vllm_config: VllmConfig) -> list[MambaSpec]:
        s = settings_of(vllm_config)
        return [layer.state_spec(vllm_config) for symbol, layer in RECURRENT.items() if s.has(symbol)]

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple:
        """All three recurrent layers keep a convolution's window and then a matrix."""
        return MambaStateCopyFuncCalculator.mamba2_state_copy_func()
