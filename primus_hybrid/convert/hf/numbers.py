"""The numbers of a config.json: their spellings, and limits that make an absurd file fail at once."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from primus_hybrid.config.files import MAX_NESTING
from primus_hybrid.config.pattern import MAX_LAYERS
from primus_hybrid.convert.hf.architectures.record import Fields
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
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_floats(item) for item in value]
    return float(value) if type(value) is int else value


def with_declared_floats(fields: Fields, config_class: type) -> Fields:
    """transformers refuses an integer for a field that its class declares as a float."""
    floats = {field.name for field in dataclasses.fields(config_class) if "float" in str(field.type)}
    return {name: _as_floats(value) if name in floats else value for name, value in fields.items()}
