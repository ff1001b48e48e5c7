"""The shape of the hybrid that a Transformer becomes, and what each holds while it generates. Free of torch."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from primus_hybrid.config.checks import check_model
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import FEED_FORWARD, windows
from primus_hybrid.convert.hf.forms import choose_form
from primus_hybrid.convert.targets import REMOTE_CODE, gguf_obstacles
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import AttentionShape, DeltaShape, Mamba2Shape, MLAShape, ModelShape

MIXERS = {"gdn": "G", "kda": "K", "mamba": "M"}
ATTENTION = {"same": "*", "mla": "+"}


def attention_places(teacher: ModelConfig) -> list[int]:
    """For each layer, the index of its attention in the pattern."""
    return [index for index, symbol in enumerate(teacher.pattern.trunk) if symbol == "*"]


def require_a_transformer(teacher: ModelConfig, name: str) -> None:
    trunk = teacher.pattern.trunk
    if others := sorted(set(trunk) - FEED_FORWARD - {"*"}):
        raise UserError(f"{name} has {KINDS[others[0]].name} layers. Give a Transformer with grouped-query attention.")
    if "*" not in trunk:
        raise UserError(f"{name} has no attention to replace. Give a Transformer.")
    if teacher.post_norm_attention_blocks:
        raise UserError(
            f"{name} has post_norm_attention_blocks, and a recurrent layer normalises its input. Give a Transformer "
            "whose norms come first."
        )
    if teacher.has_layer_norms:
        raise UserError(
            f"{name} has normalization=LayerNorm, and the new layers are fitted to RMSNorms. Give a model with those."
        )
    if teacher.num_learned_positions:
        raise UserError(f"{name} has num_learned_positions, which calibration leaves out. Give a model without them.")


@dataclass(frozen=True)
class Design:
    teacher: ModelConfig
    mixer: str = "gdn"
    attention: str = "same"
    kv_rank: int | None = None
    stock: bool = False
    """Whether a class of transformers and an architecture of llama.cpp must hold the result."""

    def __post_init__(self) -> None:
        for name, value, choices in (("mixer", self.mixer, MIXERS), ("attention", self.attention, ATTENTION)):
            if value not in choices:
                raise UserError(f"There is no {name} {value!r}. Give one of {', '.join(choices)}.")

    @property
    def changes_attention(self) -> bool:
        """Whether the layers that keep attention take another form."""
        if self.attention == "mla":
            return True
        settings = self._attention_settings(AttentionShape.from_model(self.teacher))
        return any(getattr(self.teacher, name) != value for name, value in settings.items())

    @property
    def new_symbols(self) -> str:
        """Of the mixers that are not the teacher's."""
        return MIXERS[self.mixer] + (ATTENTION[self.attention] if self.changes_attention else "")

    def _recurrent_settings(self, old: AttentionShape) -> dict[str, Any]:
        """A recurrent head for each head of the attention, and of its size."""
        if self.mixer == "mamba":
            # llama.cpp's Granite wants twice the stream's width, so there each head becomes several.
            copies = max(2 * old.hidden // (old.num_heads * old.head_dim), 1) if self.stock else 1
            sizes = {"mamba_head_dim": old.head_dim, "mamba_state_dim": old.head_dim}
            return sizes | {"mamba_num_heads": copies * old.num_heads, "mamba_num_groups": old.num_heads}
        settings: dict[str, Any] = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), old.num_heads)
        settings |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), old.head_dim)
        if self.mixer == "kda":
            settings |= {"kda_two_stage_gates": False, "kda_safe_gate": self.stock}
        return settings

    def _attention_settings(self, old: AttentionShape) -> dict[str, Any]:
        if self.attention == "same":
            if self.kv_rank is not None:
                raise UserError("--kv-rank is the size of MLA's latent. Add --attention mla, or leave it out.")
            qwen = self.stock and self.mixer == "gdn"
            return {"qk_layernorm": True, "attention_output_gate": True} if qwen else {}
        if any(windows(self.teacher)):
            raise UserError("The teacher has attention_windows, which MLA lacks. Leave out --attention mla.")
        cache, rotated = 2 * old.groups * old.head_dim, old.head_dim - old.unrotated
        rank = max(cache // 2 - rotated, old.head_dim // 2) if self.kv_rank is None else self.kv_rank
        if not 2 <= rank < cache - rotated:
            raise UserError(
                f"--kv-rank is {rank}. Beside {rotated} rotated values, a cache smaller than the teacher's {cache} "
                f"needs a rank from 2 to {cache - rotated - 1}."
            )
        sizes = {"kv_lora_rank": rank, "qk_pos_emb_head_dim": rotated, "q_lora_rank": None}
        return sizes | {"qk_head_dim": old.head_dim, "v_head_dim": old.head_dim}

    def student(self, kept: Collection[int]) -> ModelConfig:
        """The model in which these layers keep attention."""
        teacher, old = self.teacher, AttentionShape.from_model(self.teacher)
        symbols = list(teacher.pattern.trunk)
        for layer, index in enumerate(attention_places(teacher)):
            symbols[index] = ATTENTION[self.attention] if layer in kept else MIXERS[self.mixer]
        defaults = ModelConfig()
        # A preset may carry options of mixers that the teacher lacks, which calibration does not expect.
        own = {*KINDS[MIXERS[self.mixer]].options, *KINDS["+"].options} - set(KINDS["*"].options)
        settings = {name: getattr(defaults, name) for name in own}
        settings |= self._recurrent_settings(old) | self._attention_settings(old)
        # The recipe's learning rates are meant for the student as it is, however the teacher's were scaled.
        settings |= {"use_mup": False, "mup_base_hidden_size": None}
        if len(teacher.attention_windows) > 1:
            settings["attention_windows"] = [teacher.attention_windows[layer] for layer in sorted(kept)]
        model = dataclasses.replace(teacher, preset="upcycled", hybrid_layer_pattern="".join(symbols), **settings)
        check_model(model)
        return model

    def stock_obstacles(self, kept: Collection[int]) -> list[str]:
        """Why no stock class and GGUF architecture hold this design's stock form."""
        needed = "mla" if self.mixer == "kda" else "same"
        if kept and self.attention != needed:
            return [f"llama.cpp runs {self.mixer} only beside --attention {needed}."]
        model = dataclasses.replace(self, stock=True).student(kept)
        # Their remedies name settings, which are the teacher's here and cannot change.
        obstacles = [sentence.split(": ")[0].rstrip(".") + "." for sentence in gguf_obstacles(model)]
        if not obstacles and choose_form(model).model_type == REMOTE_CODE:
            return ["transformers has no class for it."]
        return obstacles


@dataclass(frozen=True)
class InferenceMemory:
    """The values that a model holds for one sequence while it generates."""

    cache_per_token: int
    """While the sequence is shorter than every window."""
    state: int
    """Of the recurrent layers and their convolutions, at any length."""

    @classmethod
    def of(cls, model: ModelConfig) -> "InferenceMemory":
        cache = state = 0
        for layer in ModelShape.from_model(model).layers:
            if isinstance(layer, AttentionShape):
                cache += 2 * layer.groups * layer.head_dim
            elif isinstance(layer, MLAShape):
                cache += layer.kv_rank + layer.rope_dim
            elif isinstance(layer, DeltaShape):
                state += layer.key_dim * layer.values + (layer.conv_width - 1) * (2 * layer.keys + layer.values)
            elif isinstance(layer, Mamba2Shape):
                convolved = layer.inner + 2 * layer.groups * layer.state
                state += layer.inner * layer.state + (layer.conv_width - 1) * convolved
        return cls(cache, state)
