"""Zeros that bring a model to the shapes that vLLM and SGLang run. The logits stay as they are."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import Slot
from primus_hybrid.convert.rewrites import pad_heads
from primus_hybrid.convert.weights import Read, Weights

if TYPE_CHECKING:
    from torch import Tensor

_SHARED_BY_HEADS = ("q_a_proj", "kv_a_proj", "f_a_proj", "g_a_proj")
_LARGEST_FP32 = 3e38
_SHARED_WIDTH = 128


class MlaSizes(NamedTuple):
    """Under the names of the settings."""

    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    v_head_dim: int

    @classmethod
    def of(cls, model: ModelConfig) -> MlaSizes:
        return cls(*(getattr(model, name) for name in cls._fields))


SERVED_MLA_SIZES = tuple(
    MlaSizes(rank, plain, 64, value) for rank in (512, 256) for plain, value in ((128, 128), (192, 256), (64, 128))
)
"""Those that vLLM's kernels for prefill and for decoding both take. DeepSeek's, which most take, come first."""


def _base_for(model: ModelConfig, rotated: int) -> float | None:
    """The RoPE base under which the first of `rotated` channels turn as the model's do, or None if there is none.

    Pair i of d channels turns by base ** (-2i / d), so the base's logarithm grows with d.
    """
    old = model.qk_pos_emb_head_dim
    if model.rope_type == "none" or rotated == old:
        return model.rotary_base
    if math.log(model.rotary_base) * rotated / old > math.log(_LARGEST_FP32):
        return None
    if model.rope_type == "yarn":
        # YaRN cuts its ramp off at the last channel, and padding would move that.
        wavelengths = model.original_max_position_embeddings / (2 * math.pi * model.beta_slow)
        if old / 2 * math.log(wavelengths, model.rotary_base) > old - 1:
            return None
    return float(model.rotary_base) ** (rotated / old)


def with_served_mla_sizes(weights: Weights) -> Weights:
    """Widens the latent and each head. A model that no served size can hold stays as it is."""
    model = weights.model
    old = MlaSizes.of(model)
    roomy = [sizes for sizes in SERVED_MLA_SIZES if all(a >= b for a, b in zip(sizes, old, strict=True))]
    if old in SERVED_MLA_SIZES or not roomy:
        return weights
    new = roomy[0]
    base = _base_for(model, new.qk_pos_emb_head_dim)
    if base is None:
        return weights
    # The scores are divided by the root of a head's size, and the latent's norm takes a mean over its rank.
    query_gain = math.sqrt((new.qk_head_dim + new.qk_pos_emb_head_dim) / (old.qk_head_dim + old.qk_pos_emb_head_dim))
    latent_gain = math.sqrt(new.kv_lora_rank / old.kv_lora_rank)

    def widened(tensor: Tensor, axis: int, *parts: str) -> Tensor:
        """`parts` name the sizes that each head has along that axis."""
        return pad_heads(tensor, axis, [getattr(old, part) for part in parts], [getattr(new, part) for part in parts])

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        tensor = read(name)
        if symbol != "+":
            return tensor
        if name in ("q_proj", "q_b_proj"):
            return widened(tensor * query_gain, 0, "qk_head_dim", "qk_pos_emb_head_dim")
        if name == "kv_a_proj":
            padded = widened(tensor, 0, "kv_lora_rank", "qk_pos_emb_head_dim")
            padded[: new.kv_lora_rank] *= latent_gain
            return padded
        if name == "kv_a_norm":
            return widened(tensor / latent_gain, 0, "kv_lora_rank")
        if name == "kv_b_proj":
            return widened(widened(tensor, 1, "kv_lora_rank"), 0, "qk_head_dim", "v_head_dim")
        return widened(tensor, 1, "v_head_dim") if name == "o_proj" else tensor

    return weights.edited(edit, rotary_base=base, **new._asdict())


def with_one_head_count(weights: Weights) -> Weights:
    """Heads of zeros in whichever of KDA and MLA has fewer. KDA must have a key head for each value head."""
    model = weights.model
    counts = {"K": model.linear_num_value_heads, "+": model.num_attention_heads}
    heads = max(counts.values())

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        tensor = read(name)
        if counts.get(symbol, heads) == heads or name in _SHARED_BY_HEADS or name.endswith("norm"):
            return tensor
        axis = 1 if name == "o_proj" else 0
        size = tensor.shape[axis]
        return pad_heads(tensor, axis, [size], [size // counts[symbol] * heads])

    return weights.edited(edit, linear_num_key_heads=heads, linear_num_value_heads=heads, num_attention_heads=heads)


def with_a_shared_expert(weights: Weights) -> Weights:
    """A narrow one of zeros, for a model with experts that has none."""
    model = weights.model
    if "E" not in model.pattern.trunk or model.moe_shared_expert_intermediate_size:
        return weights

    def edit(symbol: str, name: str, read: Read) -> Tensor:
        if name == "shared_experts.down_proj":
            return weights.zeros((model.hidden_size, _SHARED_WIDTH))
        return weights.zeros((_SHARED_WIDTH, model.hidden_size)) if name.startswith("shared_experts.") else read(name)

    return weights.edited(edit, moe_shared_expert_intermediate_size=_SHARED_WIDTH)


def in_equal_groups(weights: Weights) -> Weights:
    """Blocks of zeros make the stack groups of one length, each of which MLA ends. It must be whole blocks already."""
    trunk = weights.model.pattern.trunk
    longest = max(map(len, trunk[0::2].split("+")))
    slots: list[Slot] = []

    def add_zeros(mixer: str) -> None:
        # Servers take every block after the first with experts to have experts.
        slots.extend([(mixer, None), (slots[-1][0] if slots else "-", None)])

    def fill_group() -> None:
        while len(slots) // 2 % (longest + 1) < longest:
            add_zeros("K")

    for index in range(0, len(trunk), 2):
        if trunk[index] == "+":
            fill_group()
        slots += [(trunk[index], index), (trunk[index + 1], index + 1)]
    if trunk[-2] != "+":
        fill_group()
        add_zeros("+")
    return weights.rearranged(slots)
