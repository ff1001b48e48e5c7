"""What a conversion must know about one class, and the pieces that several records share."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import Limit, Refusals
from primus_hybrid.convert.naming import Naming
from primus_hybrid.convert.rewrites import trunk_only
from primus_hybrid.convert.rope import older_rope_fields
from primus_hybrid.convert.weights import Weights
from primus_hybrid.errors import UserError
from primus_hybrid.shapes.attention import AttentionShape

Fields = dict[str, Any]
SCAN_CHUNK = 64


@dataclass(frozen=True)
class Architecture:
    model_type: str
    classes: tuple[str, str] | None
    """The names of its config and of its language model in transformers. FLA's classes have none."""
    namings: tuple[Naming, ...]
    """Each way in which a file may hold its tensors. An export has the first."""
    fields: Mapping[str, str]
    """Their field to our setting, for the values that carry over as they are."""
    read: Callable[[Any, Collection[str]], Fields]
    """From their config and the stored tensors' names to our other settings."""
    write: Callable[[ModelConfig], Fields] = lambda model: {}
    """From a fitted model to their other fields."""
    rewrite: Callable[[Weights], Weights] = lambda weights: weights
    """To the same function in a form that the class can hold."""
    select: Callable[[Weights], Weights] = trunk_only
    """To the part of the model that the class keeps."""
    for_other_readers: Callable[[ModelConfig], Fields] = lambda model: {}
    """What config.json also states, or spells otherwise, for other engines. None takes a key out."""
    pad: Callable[[Weights], Weights] = lambda weights: weights
    """From a fitted model to a larger one that more servers load."""
    limits: tuple[Limit, ...] = ()
    refusals: Refusals = dataclasses.field(default_factory=dict)
    vllm_overrides: Callable[[ModelConfig], Fields] = lambda model: {}
    """What vLLM must be given as `--hf-overrides`."""
    fixed: Mapping[str, tuple] = dataclasses.field(default_factory=dict)
    """Their options that we lack, with the values that make no difference. An empty tuple admits any."""
    spellings: tuple[str, ...] = ()
    """Keys of config.json from which their config derives the fields that we read."""
    ties: bool = True
    """Whether transformers obeys `tie_word_embeddings`. `rewrite` adds a copy of the head for servers that do not."""
    imposed_split: str | None = None
    """How `AutoTokenizer` splits text for this type, if it does so whatever the tokenizer's files say."""

    def fit(self, weights: Weights) -> Weights:
        return self.rewrite(self.select(weights))

    def further_fields(self, model: ModelConfig) -> Fields:
        """All that config.json states beside what transformers writes."""
        rope = self.write(model).get("rope_parameters")
        return (older_rope_fields(rope) if rope else {}) | self.for_other_readers(model)


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


SIZES = same("vocab_size", "hidden_size", "max_position_embeddings", "num_attention_heads")
BLOCKS = SIZES | {"rms_norm_eps": "layernorm_epsilon"}
DENSE_BLOCKS = BLOCKS | {"intermediate_size": "ffn_hidden_size"}
GDN = same(
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)


def head_fields(model: ModelConfig) -> Fields:
    attention = AttentionShape.from_model(model)
    return {"num_key_value_heads": attention.groups, "head_dim": attention.head_dim}


def head_settings(config: Any) -> Fields:
    return {"num_query_groups": config.num_key_value_heads, "kv_channels": getattr(config, "head_dim", None)}


def block_fields(model: ModelConfig) -> Fields:
    kinds = ["full_attention" if symbol in "+*" else "linear_attention" for symbol in model.pattern.trunk[0::2]]
    return {"num_hidden_layers": len(kinds), "layer_types": kinds}


def translated_layers(config: Any, meanings: Mapping[str, Any], field: str = "layer_types") -> list[Any]:
    """What each entry of a list with one for each layer means."""
    kinds = getattr(config, field)
    if unknown := sorted(set(map(str, kinds)) - set(meanings)):
        raise UserError(f"config.json has {unknown[0]} among its {field}. Only {', '.join(meanings)} can be imported.")
    if len(kinds) != config.num_hidden_layers:
        raise UserError(f"config.json has {len(kinds)} {field}, but num_hidden_layers={config.num_hidden_layers}.")
    return [meanings[kind] for kind in kinds]


def block_pattern(config: Any, recurrent: str, attention: str, feed_forwards: Collection[str]) -> str:
    mixers = translated_layers(config, {"linear_attention": recurrent, "full_attention": attention})
    return "".join(mixer + following for mixer, following in zip(mixers, feed_forwards, strict=True))
