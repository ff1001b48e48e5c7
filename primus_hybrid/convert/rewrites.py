"""Rewrites of a model that keep its logits and remove a feature that a target lacks."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.convert.hf.configs import yarn_magnitude
from primus_hybrid.convert.targets import Slot, paired_slots
from primus_hybrid.convert.weights import Read, Weights

TRANSFORMERS_LATENT_EPSILON = 1e-6
_KEY_TENSORS = ("q_proj", "k_proj", "q_conv", "k_conv")


def fit(weights: Weights, target: str) -> Weights:
    """The same function as a model that `target`, a transformers model type or llama.cpp architecture, can hold."""
    pattern = weights.model.pattern
    if not (target == "bailing_hybrid" or (target == "bailingmoe3" and pattern.mtp_depth == 1)) or pattern.mtp != "+E":
        weights = without_mtp(weights)
    match target:
        case "kimi_linear":
            return with_latent_epsilon(_as_kimi(weights), TRANSFORMERS_LATENT_EPSILON)
        case "bailing_hybrid":
            return with_latent_epsilon(_as_ling(weights), TRANSFORMERS_LATENT_EPSILON)
        case "kimi-linear" | "bailingmoe3":
            weights = _as_kimi(weights) if target == "kimi-linear" else _as_ling(weights)
            return with_latent_epsilon(with_yarn_scale_in_queries(weights), weights.model.layernorm_epsilon)
        case "qwen35":
            return with_inert_attention(in_blocks(with_equal_head_dims(weights)), "*")
        case "qwen3_5_text" | "granitemoehybrid" | "granitehybrid" | "llama":
            return with_inert_attention(in_blocks(weights), "*")
        case "mamba2":
            return weights
    weights = with_equal_head_dims(with_repeated_keys(weights)) if "K" in pattern.trunk else weights
    return with_latent_epsilon(with_full_rank_gates(weights), TRANSFORMERS_LATENT_EPSILON)


def _as_kimi(weights: Weights) -> Weights:
    return with_inert_attention(in_blocks(with_equal_head_dims(with_repeated_keys(untied(weights)))), "+")


def _as_ling(weights: Weights) -> Weights:
    return with_mla_gate(with_full_rank_gates(_as_kimi(weights)))


def without_mtp(weights: Weights) -> Weights:
    layers = weights.model.pattern.trunk.count("E")
    return weights.with_settings(
        hybrid_layer_pattern=weights.model.pattern.trunk,
        moe_swiglu_limits=weights.model.moe_swiglu_limits[:layers],
        moe_shared_swiglu_limits=weights.model.moe_shared_swiglu_limits[:layers],
    )


def untied(weights: Weights) -> Weights:
    if weights.model.untie_embeddings_and_output_weights:
        return weights
    return weights.edited(
        lambda _, name, read: read("embedding" if name == "output" else name), untie_embeddings_and_output_weights=True
    )


def in_blocks(weights: Weights) -> Weights:
    return weights.rearranged(paired_slots(weights.model.pattern.trunk))


def with_inert_attention(weights: Weights, symbol: str) -> Weights:
    """Hybrid classes cannot keep a cache without an attention layer, so a purely recurrent model gets one of zeros."""
    model, pattern = weights.model, weights.model.pattern
    if symbol in pattern.trunk:
        return weights
    small: dict[str, Any] = {"num_attention_heads": 1, "num_query_groups": 1, "kv_channels": 64, "rope_type": "rope"}
    if symbol == "+":
        small = dict.fromkeys(["kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"], 32)
        small |= {"num_attention_heads": model.linear_num_value_heads, "q_lora_rank": None, "mla_output_gate": False}
    inert: list[Slot] = [(symbol, None), ("-", None)]
    slots: list[Slot] = [(own, index) for index, own in enumerate(pattern.trunk)]
    # llama.cpp wants dense blocks before those with experts.
    slots = inert + slots if "E" in pattern.trunk else slots + inert
    return weights.rearranged(slots, **({} if symbol in pattern.mtp else small))


def with_repeated_keys(weights: Weights) -> Weights:
    """One query and key head for each value head."""
    key_heads, value_heads = weights.model.linear_num_key_heads, weights.model.linear_num_value_heads

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        if symbol not in ("K", "G") or name not in _KEY_TENSORS:
            return read(name)
        return read(name).unflatten(0, (key_heads, -1)).repeat_interleave(value_heads // key_heads, 0).flatten(0, 1)

    return weights.edited(edit, linear_num_key_heads=value_heads)


def _pad_heads(tensor: Tensor, axis: int, old: int, new: int) -> Tensor:
    heads = tensor.movedim(axis, -1).unflatten(-1, (-1, old))
    return F.pad(heads, (0, new - old)).flatten(-2).movedim(-1, axis)


def with_equal_head_dims(weights: Weights) -> Weights:
    """Pads the smaller of the key and the value head with zeros.

    Either way the mean square that the output norm sees shrinks by smaller / larger: through the query's scale, or
    through the zeros in the mean. The norm's epsilon must shrink with it. All norms share that epsilon, so the
    residual stream is scaled to match.
    """
    key, value = weights.model.linear_key_head_dim, weights.model.linear_value_head_dim
    if key == value:
        return weights
    size = max(key, value)
    shrink = math.sqrt(min(key, value) / size)

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        tensor = read(name)
        if symbol in ("K", "G"):
            if name in _KEY_TENSORS or (symbol == "K" and name in ("f_proj", "f_b_proj", "dt_bias")):
                tensor = _pad_heads(tensor, 0, key, size)
            if name in ("v_proj", "v_conv", "g_proj", "g_b_proj", "g_bias", "o_norm", "f_a_proj", "g_a_proj"):
                tensor = _pad_heads(tensor, 0, value, size)
            if name in ("o_proj", "f_b_proj", "g_b_proj"):
                tensor = _pad_heads(tensor, 1, value, size)
            if name == "o_norm" and value < key:
                tensor = tensor * shrink
        writes_to_stream = name.endswith(("embedding", "o_proj", "down_proj", "eh_proj"))
        return tensor * shrink if writes_to_stream else tensor

    epsilon = weights.model.layernorm_epsilon * shrink**2
    return untied(weights).edited(edit, linear_key_head_dim=size, linear_value_head_dim=size, layernorm_epsilon=epsilon)


def with_full_rank_gates(weights: Weights) -> Weights:
    if not weights.model.kda_two_stage_gates:
        return weights

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        if symbol == "K" and name in ("f_proj", "g_proj"):
            return read(f"{name[0]}_b_proj") @ read(f"{name[0]}_a_proj")
        return read(name)

    return weights.edited(edit, kda_two_stage_gates=False)


def with_mla_gate(weights: Weights) -> Weights:
    """A gate with zero weights is always one half, which the output projection makes up for."""
    model = weights.model
    if model.mla_output_gate:
        return weights

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        if symbol == "+" and name == "g_proj":
            return weights.zeros((model.num_attention_heads, model.hidden_size))
        return read(name) * 2 if symbol == "+" and name == "o_proj" else read(name)

    return weights.edited(edit, mla_output_gate=True)


def with_yarn_scale_in_queries(weights: Weights) -> Weights:
    """YaRN's correction of MLA's softmax scale, which llama.cpp's Ling leaves out, as a factor on the queries."""
    model = weights.model
    if model.rope_type != "yarn":
        return weights
    scale = yarn_magnitude(model.rotary_scaling_factor, model.mscale_all_dim)

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        return read(name) * scale**2 if symbol == "+" and name in ("q_proj", "q_b_proj") else read(name)

    # This mscale keeps the magnitude of the rotated channels, which is the ratio of the two corrections.
    return weights.edited(edit, mscale=(model.mscale - model.mscale_all_dim) / scale, mscale_all_dim=0.0)


def with_latent_epsilon(weights: Weights, epsilon: float) -> Weights:
    """An RMSNorm gives the same result when its input grows by c and its epsilon by c squared."""
    model = weights.model
    scale = math.sqrt(epsilon / model.mla_layernorm_epsilon)

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        tensor = read(name)
        if symbol == "+" and name in ("q_a_proj", "kv_a_proj"):
            tensor = tensor.clone()
            tensor[: model.q_lora_rank if name == "q_a_proj" else model.kv_lora_rank] *= scale
        return tensor

    return weights.edited(edit, mla_layernorm_epsilon=epsilon)
