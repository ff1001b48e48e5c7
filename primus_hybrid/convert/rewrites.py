"""Rewrites of a model that keep its logits and remove a feature that a target lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from primus_hybrid.convert.abilities import (
    BY_LAYER,
    FEED_FORWARD,
    HF_TARGETS,
    PLAIN,
    Slot,
    options_in_effect,
    paired_slots,
)
from primus_hybrid.convert.rope import yarn_magnitude
from primus_hybrid.convert.weights import Read, Weights

if TYPE_CHECKING:
    from torch import Tensor

TRANSFORMERS_LATENT_EPSILON = 1e-6
_KEY_TENSORS = ("q_proj", "k_proj", "q_conv", "k_conv")


def as_kimi(weights: Weights) -> Weights:
    equal = with_one_epsilon(with_equal_head_dims(with_repeated_keys(untied(weights))))
    return with_inert_attention(in_blocks(equal), "+")


def as_ling(weights: Weights) -> Weights:
    return with_mla_gate(with_full_rank_gates(as_kimi(weights)))


def trunk_only(weights: Weights) -> Weights:
    """Leaves out multi-token prediction, and the options that no layer reads: a layer of zeros would."""
    model, trunk = weights.model, weights.model.pattern.trunk
    options = PLAIN | options_in_effect(model, trunk)
    cut = {name: options[name][: trunk.count(symbol)] for name, symbol in BY_LAYER.items()}
    return weights.with_settings(hybrid_layer_pattern=trunk, **options | cut)


def with_lings_mtp_only(weights: Weights) -> Weights:
    """Ling keeps multi-token prediction blocks of MLA and its own kind of experts."""
    pattern = weights.model.pattern
    ling = next(target for target in HF_TARGETS if target.name == "bailing_hybrid")
    return weights if pattern.mtp == "+E" and not ling.unmet(weights.model, pattern.symbols) else trunk_only(weights)


def untied(weights: Weights) -> Weights:
    if weights.model.untie_embeddings_and_output_weights:
        return weights
    return weights.edited(
        lambda _, name, read: read("embedding" if name == "output" else name), untie_embeddings_and_output_weights=True
    )


def with_mup_factor_in_head(weights: Weights) -> Weights:
    """For a class that stores a norm's scale less one. In bf16, little would be left of muP's small final scale."""
    ratio = weights.model.mup_ratio
    if ratio <= 1:
        return weights

    def edit(_: str, name: str, read: Read) -> Tensor:
        if name == "output":
            return read(name) / ratio
        return read(name) * ratio if "final_norm" in name else read(name)

    return untied(weights).edited(edit, use_mup=False, mup_base_hidden_size=None)


def in_blocks(weights: Weights, feed_forward: str = "-") -> Weights:
    return weights.rearranged(paired_slots(weights.model.pattern.trunk, feed_forward))


def in_even_blocks(weights: Weights, **attention: Any) -> Weights:
    """Blocks, one of them with attention. If the model has experts and no MLP, so have the blocks that are added."""
    feed_forward = "E" if set(weights.model.pattern.trunk) & FEED_FORWARD == {"E"} else "-"
    return with_inert_attention(in_blocks(weights, feed_forward), "*", feed_forward, **attention)


def as_qwen_hybrid(weights: Weights) -> Weights:
    heads = weights.model.linear_num_key_heads  # Any tensor parallelism that splits GDN then splits attention too.
    return in_even_blocks(weights, num_attention_heads=heads, qk_layernorm=True, attention_output_gate=True)


def with_inert_attention(weights: Weights, symbol: str, feed_forward: str = "-", **options: Any) -> Weights:
    """Hybrid classes cannot keep a cache without an attention layer, so a purely recurrent model gets one of zeros."""
    model, pattern = weights.model, weights.model.pattern
    if symbol in pattern.trunk:
        return weights
    small: dict[str, Any] = {"num_attention_heads": 1, "num_query_groups": 1, "kv_channels": 64, "rope_type": "rope"}
    if symbol == "+":
        small = dict.fromkeys(["kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"], 32)
        small |= {"num_attention_heads": model.linear_num_value_heads, "q_lora_rank": None, "mla_output_gate": False}
    inert: list[Slot] = [(own, None) for own in symbol + feed_forward]
    slots: list[Slot] = [(own, index) for index, own in enumerate(pattern.trunk)]
    # llama.cpp wants dense blocks before those with experts.
    slots = inert + slots if "E" in pattern.trunk and feed_forward != "E" else slots + inert
    return weights.rearranged(slots, **({} if symbol in pattern.mtp else small | options))


def with_repeated_keys(weights: Weights) -> Weights:
    """One query and key head for each value head."""
    key_heads, value_heads = weights.model.linear_num_key_heads, weights.model.linear_num_value_heads

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        if symbol not in ("K", "G") or name not in _KEY_TENSORS:
            return read(name)
        return read(name).unflatten(0, (key_heads, -1)).repeat_interleave(value_heads // key_heads, 0).flatten(0, 1)

    return weights.edited(edit, linear_num_key_heads=value_heads)


def pad_heads(tensor: Tensor, axis: int, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Each head along `axis` has parts of the `old` sizes. Zeros at their ends bring them to the `new` ones."""
    heads = tensor.movedim(axis, -1).unflatten(-1, (-1, sum(old)))
    padded = heads.new_zeros(*heads.shape[:-1], sum(new))
    for index, part in enumerate(heads.split(list(old), -1)):
        start = sum(new[:index])
        padded[..., start : start + old[index]] = part
    return padded.flatten(-2).movedim(-1, axis)


def with_equal_head_dims(weights: Weights) -> Weights:
    """Pads the smaller of the key and the value head with zeros.

    Either way the mean square that the output norm sees shrinks by smaller / larger: through the query's scale, or
    through the zeros in the mean. The norm's epsilon must shrink with it.
    """
    key, value = weights.model.linear_key_head_dim, weights.model.linear_value_head_dim
    if key == value or not set(weights.model.pattern.symbols) & {"K", "G"}:
        return weights
    size = max(key, value)
    shrink = math.sqrt(min(key, value) / size)

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        tensor = read(name)
        if symbol in ("K", "G"):
            if name in _KEY_TENSORS or (symbol == "K" and name in ("f_proj", "f_b_proj", "dt_bias")):
                tensor = pad_heads(tensor, 0, [key], [size])
            if name in ("v_proj", "v_conv", "g_proj", "g_b_proj", "g_bias", "o_norm", "f_a_proj", "g_a_proj"):
                tensor = pad_heads(tensor, 0, [value], [size])
            if name in ("o_proj", "f_b_proj", "g_b_proj"):
                tensor = pad_heads(tensor, 1, [value], [size])
            if name == "o_norm" and value < key:
                tensor = tensor * shrink
        return tensor

    epsilon = (weights.model.linear_layernorm_epsilon or weights.model.layernorm_epsilon) * shrink**2
    return weights.edited(edit, linear_key_head_dim=size, linear_value_head_dim=size, linear_layernorm_epsilon=epsilon)


def with_one_epsilon(weights: Weights) -> Weights:
    """Gives every norm the epsilon of KDA's and GDN's output norm, and scales what the others see to match."""
    model = weights.model
    epsilon = model.linear_layernorm_epsilon
    if epsilon is None or epsilon == model.layernorm_epsilon:
        return weights
    symbols = model.pattern.symbols
    assert "M" not in symbols and not ("*" in symbols and model.post_norm_attention_blocks)
    scale = math.sqrt(epsilon / model.layernorm_epsilon)

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        if symbol == "*" and model.qk_layernorm:  # The values then carry the scale on to the stream.
            return read(name) * scale if name in ("qkv_proj", "qkv_bias") else read(name)
        writes_to_stream = name.rpartition(".")[2] in ("embedding", "o_proj", "down_proj", "eh_proj")
        return read(name) * scale if writes_to_stream else read(name)

    return untied(weights).edited(edit, layernorm_epsilon=epsilon, linear_layernorm_epsilon=None)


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


def within_learned_positions(weights: Weights) -> Weights:
    """States no longer a context than the table of positions has."""
    stated, positions = weights.model.max_position_embeddings, weights.model.num_learned_positions
    return weights.with_settings(max_position_embeddings=min(stated, positions or stated))


def with_latent_epsilon(weights: Weights, epsilon: float = TRANSFORMERS_LATENT_EPSILON) -> Weights:
    """A norm gives the same result when its input grows by c and its epsilon by c squared."""
    model = weights.model
    scale = math.sqrt(epsilon / model.mla_layernorm_epsilon)

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        tensor = read(name)
        if symbol == "+" and name in ("q_a_proj", "kv_a_proj"):
            tensor = tensor.clone()
            tensor[: model.q_lora_rank if name == "q_a_proj" else model.kv_lora_rank] *= scale
        if symbol == "+" and model.mla_second_latent_norm and name.startswith(("q_a_norm", "kv_a_norm")):
            tensor = tensor * scale  # The first norm's result is the second's input.
        return tensor

    return weights.edited(edit, mla_layernorm_epsilon=epsilon)
