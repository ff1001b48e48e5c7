"""Reads config.json. The forms that other programs write become the config of a transformers class."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from primus_hybrid.config.files import MAX_NESTING
from primus_hybrid.config.pattern import MAX_LAYERS
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.architectures.record import Fields
from primus_hybrid.convert.hf.configs import config_class
from primus_hybrid.errors import UserError

MAX_BYTES = 16 << 20
_LARGEST = {
    r"(\w+_)?(num|n)_(\w+_)?layers?|first_k_dense_replace": MAX_LAYERS,
    r"(\w+_)?(num|n)_(\w+_)?(experts|heads|groups)": 1 << 13,
    r"vocab_size": 1 << 24,
    r"num_labels": 1 << 20,
    r"(\w+_)?(hidden_size|intermediate_size|dim|rank|state_size|d_\w+|expand|kernel)": 1 << 20,
}
"""By the pattern of a key. Each is far above that of any model."""
_AS_GOOD_AS_INFINITE = 1e38
"""A writer whose JSON has no infinity gives the largest float, of 32 or 64 bits."""


def refuse_absurd_values(value: Any, file: Path, name: str = "", depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise UserError(f"{file} is nested more than {MAX_NESTING} levels deep, so it is no model's config.")
    if isinstance(value, dict):
        for key, item in value.items():
            refuse_absurd_values(item, file, key, depth + 1)
    elif isinstance(value, list):
        for item in value:
            refuse_absurd_values(item, file, name, depth + 1)
    elif isinstance(value, int | float):
        for pattern, largest in _LARGEST.items():
            if value > largest and re.fullmatch(pattern, name):
                raise UserError(f"{file} has {name}={value}, and the limit is {largest:,}. Mend the file.")


def in_one_spelling(value: Any) -> Any:
    """Whole numbers become integers, and the largest floats infinity."""
    if isinstance(value, dict):
        return {name: in_one_spelling(item) for name, item in value.items()}
    if isinstance(value, list):
        return [in_one_spelling(item) for item in value]
    if isinstance(value, int | float) and value > _AS_GOOD_AS_INFINITE:
        return math.inf
    if isinstance(value, int | float) and abs(value) > 2**53:  # torch takes no such integer.
        return float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_floats(item) for item in value]
    return float(value) if type(value) is int else value


def with_declared_floats(fields: Fields, config_class: type) -> Fields:
    """transformers refuses an integer for a field that its class declares as a float."""
    floats = {field.name for field in dataclasses.fields(config_class) if "float" in str(field.type)}
    return {name: _as_floats(value) if name in floats else value for name, value in fields.items()}


NO_LIMIT = (None, (0, math.inf), [0, math.inf])
_LOADING: dict[str, tuple] = dict.fromkeys(["quantization_config", "transformers_weights", "per_layer_config"], (None,))
"""What would change how transformers reads any model."""
_WRAPPERS = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
_MAMBA_SSM: dict[str, tuple] = {
    "norm_before_gate": (False,),
    "D_has_hdim": (False,),
    "rmsnorm": (True,),
    "rms_norm": (True,),
    "dt_limit": NO_LIMIT,
}
"""Options of FLA's and state-spaces' Mamba2 that transformers' class does not know."""
# state-spaces' name of a layer's option, transformers' name, and state-spaces' default.
_NATIVE_LAYER = (
    *(("d_state", "state_size", 128), ("d_conv", "conv_kernel", 4), ("expand", "expand", 2)),
    *(("headdim", "head_dim", 64), ("ngroups", "n_groups", 1), ("chunk_size", "chunk_size", 256)),
    *(("bias", "use_bias", False), ("conv_bias", "use_conv_bias", True)),
)


def read_json(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from error


def require(fields: Mapping[str, Any], fixed: Mapping[str, tuple]) -> None:
    """Refuses an option that has none of the values at which we can do without it."""
    for name, allowed in fixed.items():
        if allowed and fields.get(name, allowed[0]) not in allowed:
            raise UserError(
                f"config.json has {name}={fields[name]!r}. Only models with {name}={allowed[0]!r} can be imported."
            )


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _text_model(fields: Fields) -> tuple[Fields, Fields]:
    """The wrapper's class goes by the outer tie, and the text model's by the inner. The tensors settle a difference."""
    text = {**(fields.get("text_config") or {}), "model_type": _WRAPPERS[fields["model_type"]]}
    text["tie_word_embeddings"] = bool(text.get("tie_word_embeddings") or fields.get("tie_word_embeddings"))
    return text, _without(fields, "text_config", "tie_word_embeddings")


def _flas_mamba2(fields: Fields) -> tuple[Fields, Fields]:
    """FLA has the same model type as transformers, with other names and further options."""
    require(fields, _MAMBA_SSM)
    epsilon = fields["norm_eps"]
    if fields.get("layer_norm_epsilon", epsilon) != epsilon:
        raise UserError(
            f"config.json has FLA's norm_eps={epsilon} and transformers' layer_norm_epsilon="
            f"{fields['layer_norm_epsilon']}. Take out the one that the model was not trained with."
        )
    sizes = {"hidden_size": 2048, "expand": 2, "head_dim": 64, "n_groups": 1} | fields
    sizes["num_heads"] = sizes["expand"] * sizes["hidden_size"] // sizes["head_dim"]
    return _without(sizes, "norm_eps", *_MAMBA_SSM) | {"layer_norm_epsilon": epsilon}, {}


def _state_spaces(fields: Fields) -> tuple[Fields, Fields]:
    """The format of the package mamba_ssm, which has no model type."""
    layer = {"layer": "Mamba1"} | (fields.get("ssm_cfg") or {})
    lacking: dict[str, tuple] = {"layer": ("Mamba2",), "d_intermediate": (0,), "attn_layer_idx": ([], None)}
    fixed = _MAMBA_SSM | lacking | {"d_ssm": (None,)}
    require(fields | layer, fixed)
    multiple = fields.get("pad_vocab_size_multiple", 8)
    config: Fields = {theirs: layer.get(native, default) for native, theirs, default in _NATIVE_LAYER} | {
        "model_type": "mamba2",
        "hidden_size": fields["d_model"],
        "num_hidden_layers": fields["n_layer"],
        "vocab_size": -(-fields["vocab_size"] // multiple) * multiple,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": fields.get("tie_embeddings", True),
    }
    config["num_heads"] = config["expand"] * config["hidden_size"] // config["head_dim"]
    used = ("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple", "tie_embeddings", "ssm_cfg", *fixed)
    return config, _without(fields | layer, *used, *(native for native, _, _ in _NATIVE_LAYER))


def _translated(fields: Fields) -> tuple[Fields, Fields]:
    """The fields of the language model as its class takes them, and the file's other keys."""
    model_type = fields.get("model_type")
    if model_type in _WRAPPERS:
        return _text_model(fields)
    if model_type == "mamba2" and "norm_eps" in fields:
        return _flas_mamba2(fields)
    if model_type is None and {"d_model", "n_layer", "vocab_size"} <= fields.keys():
        return _state_spaces(fields)
    return fields, {}


def read_config_and_keys(folder: Path) -> tuple[Any, Fields]:
    """The config of the folder's language model, and the stated keys that its import has still to account for."""
    file = folder / "config.json"
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB for a model's config.")
    written = read_json(file)
    require(written, _LOADING)
    refuse_absurd_values(written, file)
    try:
        fields, others = _translated(in_one_spelling(PreTrainedConfig.get_config_dict(folder)[0]))
        model_type = fields.get("model_type")
        if model_type not in ARCHITECTURES:
            known = ", ".join([*ARCHITECTURES, *_WRAPPERS])
            held = f"a model of type {model_type}" if model_type else "a config.json without a model_type"
            raise UserError(f"{folder} holds {held}. These can be imported: {known}, and state-spaces' Mamba2.")
        require(fields, _LOADING)
        stated = others | fields
        if ARCHITECTURES[model_type].classes is None:
            return SimpleNamespace(**fields), stated
        kind = config_class(model_type)
        config = kind.from_dict(with_declared_floats(fields, kind))
    except UserError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, OSError, StrictDataclassError) as error:
        raise UserError(f"transformers refuses {file}: {' '.join(str(error).split())}") from error
    if model_type == "mamba2":
        # This is meant for new weights, but transformers would also shrink the trained ones as it loads them.
        config.rescale_prenorm_residual = False
    return config, stated
