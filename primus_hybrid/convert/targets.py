"""Chooses the transformers class and the llama.cpp architecture that compute a model exactly. Free of torch."""

from primus_hybrid.config.kinds import KINDS, SHIPPED_SYMBOLS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import FEED_FORWARD, GGUF_TARGETS, HF_TARGETS, Target

REMOTE_CODE = "primus_hybrid"
_GGUF_OF_IMPORT = {"qwen3_5_moe_text": "qwen35moe"}


def reachable_targets(model: ModelConfig) -> dict[str, str | None]:
    """For each export target None, or why the model cannot reach it and which setting would change that."""
    return {"hf": hf_obstacle(model), "gguf": " ".join(gguf_obstacles(model)) or None}


def hf_obstacle(model: ModelConfig) -> str | None:
    """The shipped modeling file has every built-in layer, but none that `register_mixer` added."""
    if added := sorted(set(model.pattern.trunk) - SHIPPED_SYMBOLS):
        return f"transformers has no layer for {added[0]}: take it out of hybrid_layer_pattern."
    return None


def exact_classes(model: ModelConfig) -> list[str]:
    """The model types built into transformers that compute this model, in the order of preference."""
    return [target.name for target in HF_TARGETS if target.has_mixers(model) and not target.obstacles(model)]


def _nearest_gguf(model: ModelConfig) -> Target | None:
    preferred = _GGUF_OF_IMPORT.get(model.preset)
    other_decay = "kimi-linear" if model.kda_safe_gate else "bailingmoe3"
    targets = [target for target in GGUF_TARGETS if target.has_mixers(model) and target.name != other_decay]
    if set(model.pattern.trunk) & FEED_FORWARD:
        targets = [target for target in targets if any(target.feed_forwards)]
    return min(targets, key=lambda target: (len(target.obstacles(model)), target.name != preferred), default=None)


def gguf_architecture(model: ModelConfig) -> str | None:
    """The nearest architecture of llama.cpp. It is exact if `gguf_obstacles` finds nothing."""
    target = _nearest_gguf(model)
    return target.name if target else None


def gguf_obstacles(model: ModelConfig) -> list[str]:
    if model.post_norm_attention_blocks and "*" in model.pattern.trunk:
        return ["llama.cpp has no architecture for OLMo Hybrid's blocks: set post_norm_attention_blocks=false."]
    if target := _nearest_gguf(model):
        return target.obstacles(model)
    mixers = set(model.pattern.trunk) - FEED_FORWARD
    names = " + ".join(kind.name for symbol, kind in KINDS.items() if symbol in mixers)
    return [
        f"llama.cpp has no architecture for {names or 'a model without mixers'}. Use one kind of mixer in "
        "hybrid_layer_pattern (K, G, M or *), G or M beside *, or K beside MLA with kda_safe_gate=true."
    ]
