"""One record for each architecture of llama.cpp. `convert.abilities` says which models each can hold."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert import rewrites
from primus_hybrid.convert.gguf import metadata, names
from primus_hybrid.convert.naming import Naming, Rule
from primus_hybrid.convert.weights import Weights


@dataclass(frozen=True)
class GgufArchitecture:
    naming: Naming
    keys: Callable[[ModelConfig], dict[str, Any]]
    """Of a fitted model. In the file, the architecture's name prefixes each."""
    rewrite: Callable[[Weights], Weights] = lambda weights: weights
    select: Callable[[Weights], Weights] = rewrites.trunk_only
    computed: Callable[[ModelConfig], dict[str, Rule]] = lambda model: {}
    """Tensors that follow from the settings."""

    def fit(self, weights: Weights) -> Weights:
        """The same function as a model that the architecture can hold."""
        return self.rewrite(self.select(weights))

    def rules(self, model: ModelConfig) -> dict[str, Rule]:
        return self.naming.rules(model) | self.computed(model)


def _with_plain_mla(weights: Weights) -> Weights:
    return rewrites.with_latent_epsilon(rewrites.with_yarn_scale_in_queries(weights), weights.model.layernorm_epsilon)


def _with_one_mtp_block(weights: Weights) -> Weights:
    return (rewrites.with_lings_mtp_only if weights.model.pattern.mtp_depth == 1 else rewrites.trunk_only)(weights)


def _as_qwen(weights: Weights) -> Weights:
    return rewrites.as_qwen_hybrid(rewrites.with_one_epsilon(rewrites.with_equal_head_dims(weights)))


_QWEN = GgufArchitecture(names.QWEN, metadata.transformer_keys, rewrites.in_blocks)
_QWEN_3_5 = GgufArchitecture(names.QWEN_3_5, metadata.qwen_hybrid_keys, _as_qwen)
_NEMOTRON = GgufArchitecture(
    names.NEMOTRON, metadata.nemotron_keys, lambda weights: rewrites.with_inert_attention(weights, "*", "")
)
_GRANITE = GgufArchitecture(names.STANDARD, metadata.granite_keys, rewrites.in_even_blocks)
ARCHITECTURES = {
    "llama": GgufArchitecture(
        names.STANDARD, metadata.transformer_keys, rewrites.in_blocks, computed=names.rope_divisors
    ),
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen35": _QWEN_3_5,
    "qwen35moe": _QWEN_3_5,
    "qwen3next": dataclasses.replace(_QWEN_3_5, naming=names.QWEN_NEXT),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "granite": _GRANITE,
    "granitehybrid": _GRANITE,
    "mamba2": GgufArchitecture(names.STANDARD, metadata.mamba2_keys),
    "kimi-linear": GgufArchitecture(
        names.STANDARD, metadata.kimi_keys, lambda weights: _with_plain_mla(rewrites.as_kimi(weights))
    ),
    "bailingmoe3": GgufArchitecture(
        names.STANDARD,
        metadata.ling_keys,
        lambda weights: _with_plain_mla(rewrites.as_ling(weights)),
        _with_one_mtp_block,
    ),
}
