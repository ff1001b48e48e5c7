"""The config of a transformers or FLA folder as our model settings, with an account of every key."""

from collections.abc import Collection
from typing import Any

from primus_hybrid.config.checks import check_model
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.values import setting_value
from primus_hybrid.convert.abilities import ranks_groups_by_best_two
from primus_hybrid.convert.engines import SGLANG_REFUSAL_KEY, TRANSFORMERS_4_REFUSAL_KEY
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.architectures.record import Fields
from primus_hybrid.convert.hf.dialects import NO_LIMIT, require
from primus_hybrid.convert.rope import ROPE_KEYS
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.errors import UserError

# Options of theirs that we have no counterpart for, and the values at which they make no difference.
_FIXED: dict[str, tuple] = {
    "hidden_act": ("silu", "swish"),
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"], (False,)),
    **dict.fromkeys(["use_conv_bias", "mamba_conv_bias", "norm_topk_prob", "is_causal"], (True,)),
    "time_step_limit": NO_LIMIT,
}
# What describes the file or its use, and not the model. The tokenizer takes the start and stop tokens.
_ABOUT_THE_FILE = (
    *("model_type", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "output_router_logits"),
    *(SGLANG_REFUSAL_KEY, TRANSFORMERS_4_REFUSAL_KEY),
)
_OLDER_SPELLINGS = {"rope_parameters": ("rope_theta", "rope_scaling")}


class _Watched:
    """A config that remembers which of its fields were asked for."""

    def __init__(self, config: Any) -> None:
        self._config, self.asked = config, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.asked.add(name)
        return getattr(self._config, name)


def model_settings(config: Any, stated: Fields, tensor_names: Collection[str]) -> tuple[ModelConfig, list[str]]:
    """The model as it is stored, padding and layers of zeros included, and the stated keys that play no part in it."""
    record, watched = ARCHITECTURES[config.model_type], _Watched(config)
    fixed = _FIXED | dict(record.fixed)
    require({name: getattr(watched, name) for name in fixed if hasattr(config, name)}, fixed)
    try:
        settings = {ours: getattr(watched, theirs) for theirs, ours in record.fields.items()}
        settings |= record.read(watched, tensor_names)
    except AttributeError as error:
        raise UserError(f"config.json lacks the field {error.name}.") from error
    except ZeroDivisionError:
        raise UserError("config.json has 0 for a size or a step that must be at least 1. Mend the file.") from None
    tied = record.ties and getattr(watched, "tie_word_embeddings", False)
    settings["untie_embeddings_and_output_weights"] = not tied
    settings.setdefault("preset", config.model_type)
    model = ModelConfig(**{name: setting_value(f"model.{name}", settings[name], "config.json") for name in settings})
    check_model(model)
    if "E" in model.pattern.trunk and config.model_type != REMOTE_CODE and not ranks_groups_by_best_two(model):
        raise UserError(
            "This model ranks expert groups by their best two experts, and Megatron by their best "
            "num_experts_per_tok / topk_group. Only models where that is two can be imported."
        )
    used = watched.asked | {*record.spellings, *_ABOUT_THE_FILE}
    # A key that our export of this model would have too says nothing new.
    used |= {name for name, value in record.for_other_readers(model).items() if stated.get(name) == value}
    used |= {older for name in watched.asked for older in _OLDER_SPELLINGS.get(name, ())}
    used |= {name for pair in getattr(config, "attribute_map", {}).items() if used & set(pair) for name in pair}
    unused = [name for name, value in stated.items() if name not in used and value is not None]
    if "rope_parameters" in used:
        read = (*ROPE_KEYS, "partial_rotary_factor") if "rotary_percent" in settings else ROPE_KEYS
        rope = getattr(config, "rope_parameters", None) or ()
        unused += [f"rope_parameters.{name}" for name in rope if name not in read]
    return model, sorted(name for name in unused if not name.startswith("_"))
