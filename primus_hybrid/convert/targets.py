"""Which transformers class and which llama.cpp architecture compute a model exactly. Free of torch."""

from primus_hybrid.config.kinds import KINDS, SHIPPED_SYMBOLS
from primus_hybrid.config.model import ModelConfig

REMOTE_CODE = "primus_hybrid"
FEED_FORWARD = frozenset("-E")

Slot = tuple[str, int | None]
"""A sublayer's symbol and its index in the source model, or None for a sublayer of zeros."""


def reachable_targets(model: ModelConfig) -> dict[str, str | None]:
    """For each export target None, or why the model cannot reach it and which setting would change that."""
    return {"hf": hf_obstacle(model), "gguf": " ".join(gguf_obstacles(model)) or None}


def hf_obstacle(model: ModelConfig) -> str | None:
    """The shipped modeling file has every built-in layer, but none that `register_mixer` added."""
    added = sorted(set(model.pattern.trunk) - SHIPPED_SYMBOLS)
    return f"transformers has no layer for {added[0]}: take it out of hybrid_layer_pattern." if added else None


def paired_slots(trunk: str) -> list[Slot]:
    """The sublayers as (mixer, feed-forward) blocks, with zeros where a block lacks one of the two."""
    filler = next((symbol for symbol in trunk if symbol not in FEED_FORWARD), "*")
    slots: list[Slot] = []
    for index, symbol in enumerate(trunk):
        if (symbol in FEED_FORWARD) != (len(slots) % 2 == 1):
            slots.append((filler if symbol in FEED_FORWARD else "-", None))
        slots.append((symbol, index))
    return slots + [("-", None)] * (len(slots) % 2)


def hf_model_type(model: ModelConfig) -> str:
    """The class built into transformers that is exact for this model, or else our own modeling file."""
    symbols = set(model.pattern.trunk)
    mixers = symbols - FEED_FORWARD
    if mixers in ({"K"}, {"K", "+"}) and not model.kda_gate_bias and not _expert_obstacles(model):
        return "bailing_hybrid" if _beyond_kimi(model) else "kimi_linear"
    if "E" in symbols:
        return REMOTE_CODE
    if mixers == {"G"}:
        return "qwen3_5_text"
    if mixers in ({"M"}, {"M", "*"}):
        return "mamba2" if symbols == {"M"} else "granitemoehybrid"
    if mixers == {"*"} and model.hidden_size % model.num_attention_heads == 0:
        return "llama"
    return REMOTE_CODE


def gguf_architecture(model: ModelConfig) -> str | None:
    """The nearest architecture of llama.cpp. It is exact if `gguf_obstacles` finds nothing."""
    symbols = set(model.pattern.trunk)
    mixers = symbols - FEED_FORWARD
    if mixers in ({"K"}, {"K", "+"}):
        return "bailingmoe3" if model.kda_safe_gate else "kimi-linear"
    if mixers in ({"M"}, {"M", "*"}):
        return "mamba2" if symbols == {"M"} else "granitehybrid"
    return {frozenset("G"): "qwen35", frozenset("*"): "llama"}.get(frozenset(mixers))


def gguf_obstacles(model: ModelConfig) -> list[str]:
    symbols = set(model.pattern.trunk)
    architecture = gguf_architecture(model)
    if architecture is None:
        names = " + ".join(kind.name for symbol, kind in KINDS.items() if symbol in symbols - FEED_FORWARD)
        return [
            f"llama.cpp has no architecture for {names or 'a model without mixers'}. Use one kind of mixer in "
            "hybrid_layer_pattern (K, G, M or *), or K beside MLA with kda_safe_gate=true."
        ]
    obstacles = _kda_obstacles(model) if "K" in symbols else []
    if "E" in symbols and "K" not in symbols:
        obstacles.append("llama.cpp runs these experts only beside KDA: use - for E in hybrid_layer_pattern.")
    if architecture == "granitehybrid" and model.mamba_expand != 2:
        obstacles.append("llama.cpp's Mamba2 with MLPs needs mamba_expand=2.")
    if symbols & {"+", "*"} and model.rope_type == "yarn" and (model.beta_fast, model.beta_slow) != (32, 1):
        obstacles.append("llama.cpp's YaRN needs beta_fast=32 beta_slow=1.")
    return obstacles


def _kda_obstacles(model: ModelConfig) -> list[str]:
    trunk = model.pattern.trunk
    obstacles = _expert_obstacles(model)
    if model.kda_gate_bias:
        obstacles.append("llama.cpp's KDA has no bias on the output gate: set kda_gate_bias=false.")
    features = _beyond_kimi(model) + ["a query rank"] * ("+" in trunk and model.q_lora_rank is not None)
    if features and not model.kda_safe_gate:
        obstacles.append(
            f"llama.cpp runs KDA with {' and '.join(features)} only under the bounded decay: set kda_safe_gate=true."
        )
    if "+" in trunk and model.num_attention_heads != model.linear_num_value_heads:
        obstacles.append(
            f"llama.cpp has one head count for KDA and MLA: set num_attention_heads={model.linear_num_value_heads}."
        )
    if "E-" in "".join(symbol for symbol, _ in paired_slots(trunk)[1::2]):
        obstacles.append("llama.cpp needs an E after every mixer from the first E on: change hybrid_layer_pattern.")
    return obstacles


def _beyond_kimi(model: ModelConfig) -> list[str]:
    """The model's features that Ling has and Kimi Linear lacks."""
    trunk = model.pattern.trunk
    features = {
        "the bounded decay": model.kda_safe_gate,
        "full-rank gates": not model.kda_two_stage_gates,
        "RoPE in MLA": "+" in trunk and model.rope_type != "none",
        "a gate on MLA": "+" in trunk and model.mla_output_gate,
        "SwiGLU limits": "E" in trunk and any(model.moe_swiglu_limits + model.moe_shared_swiglu_limits),
    }
    return [name for name, present in features.items() if present]


def ranks_groups_by_best_two(model: ModelConfig) -> bool:
    """Whether Megatron's ranking of expert groups picks what that of transformers and llama.cpp picks."""
    used = model.moe_router_group_topk
    return used == model.moe_router_num_groups or model.moe_router_topk // used == 2


def _expert_obstacles(model: ModelConfig) -> list[str]:
    if "E" not in model.pattern.trunk:
        return []
    obstacles = []
    shared, width = model.moe_shared_expert_intermediate_size, model.moe_ffn_hidden_size
    if not shared or shared % width:
        obstacles.append(
            f"The shared expert must be a whole number of experts: set moe_shared_expert_intermediate_size={width}."
        )
    if not ranks_groups_by_best_two(model):
        obstacles.append(
            f"Groups must be ranked by their best two experts: set moe_router_topk={2 * model.moe_router_group_topk}."
        )
    return obstacles
