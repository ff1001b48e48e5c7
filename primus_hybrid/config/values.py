"""Turning the names and values that people write into those of the schema."""

import math
import os
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from primus_hybrid.bucket import Location, is_url, refuse_credentials
from primus_hybrid.config.files import parse_yaml
from primus_hybrid.config.layers import Values
from primus_hybrid.config.pattern import expanded
from primus_hybrid.config.schedules import MAGNITUDES
from primus_hybrid.config.schema import BARE_NAMES, SECTIONS, SETTINGS, Variable
from primus_hybrid.config.unknown import advice
from primus_hybrid.data.blend import as_words, may_be_data, name_and_path
from primus_hybrid.errors import UserError

HOME_RELATIVE = {name for name in SETTINGS if name.endswith(("_path", "run_dir", "tokenizer_model"))}
"""Settings in which `~` is the home folder."""
_PATTERN_LISTS = ("optimizer.freeze", "optimizer.lr_multipliers")
_IN_BUCKETS = ("data.train_data_path", "data.valid_data_path", "data.tokenizer_model")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass
class _Environment:
    environment: dict[str, Variable]


def setting_name(name: str, where: str) -> str:
    """The dotted name of a setting that is given bare or dotted."""
    if name in SETTINGS:
        return name
    if name in BARE_NAMES:
        return BARE_NAMES[name]
    if name in ("optimizer.name", "optimizer.type"):
        raise UserError(f"{where}: unknown key {name!r}. The key that names the optimizer is optimizer.optimizer.")
    bare = name.rpartition(".")[2]
    hint = advice(bare, BARE_NAMES, BARE_NAMES) if "." in name else advice(bare, [*BARE_NAMES, *set(SECTIONS) - {bare}])
    raise UserError(f"{where}: unknown key {name!r}. {hint}")


def _scalar(kind: type, value: Any) -> Any:
    if isinstance(value, list | dict) or value is None:
        raise ValueError
    text = str(value).strip()
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is int:
        suffix = text[-1] if text[-1:].isalpha() else ""
        number = Decimal(text.removesuffix(suffix)) * MAGNITUDES[suffix]
        if abs(number) >= 2**63 or number != int(number):
            raise ValueError
        return int(number)
    if kind is float and not math.isfinite(float(text)):
        raise ValueError
    return float(text) if kind is float else str(value)


def split_paths(text: str) -> list[str]:
    """One path, which may hold spaces, or Megatron's form of a blend: words apart by white space."""
    words = text.split()
    is_one_path = may_be_data(text) and "://" not in text
    if not is_one_path and (not words or re.fullmatch(r"[\d.eE+-]+", words[0]) or all(map(may_be_data, words))):
        return words
    return [text]


def _patterns(value: Any) -> list[str]:
    """These are no paths, and YAML would take a `*` at the start of one for an alias."""
    if isinstance(value, str):
        inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        return [word.strip("'\"") for word in inner.replace(",", " ").split()]
    if isinstance(value, dict):
        return [f"{pattern}={factor}" for pattern, factor in value.items()]
    return [_scalar(str, item) for item in (value if isinstance(value, list | tuple) else [value])]


def _list(kind: type, value: Any, name: str) -> list[Any]:
    if name in _PATTERN_LISTS:
        return _patterns(value)
    if name == "data.train_data_path" and isinstance(value, str) and not value.strip():
        return [""]  # Unlike no data at all, this is refused.
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = parse_yaml(value, name)
    elif isinstance(value, str):
        value = split_paths(value) if kind is str else value.replace(",", " ").split()
    if kind is str and isinstance(value, list | tuple | dict):
        value = as_words(value, name)
    return [_scalar(kind, item) for item in (value if isinstance(value, list | tuple) else [value])]


def _variables(value: Any, where: str) -> Any:
    """The one nested setting, which OmegaConf checks against the schema's dataclass."""
    if isinstance(value, dict) and all(isinstance(item, Variable) for item in value.values()):
        return value
    if not isinstance(value, dict) or not all(isinstance(item, dict | Variable) for item in value.values()):
        raise UserError(f"{where} holds `NAME: {{value: ...}}` lines, and can be set in a file only.")
    try:
        checked = OmegaConf.merge(OmegaConf.structured(_Environment), {"environment": value})
        plain: Any = OmegaConf.to_container(checked, resolve=False)
    except OmegaConfBaseException as error:
        raise UserError(f"{where}: {str(error).splitlines()[0]}") from None
    if not all(isinstance(variable["dense_only"], bool) for variable in plain["environment"].values()):
        raise UserError(f"{where}: dense_only must be true or false.")
    return {name: Variable(**variable) for name, variable in plain["environment"].items()}


def _check_range(name: str, value: Any, where: str) -> None:
    rules = SETTINGS[name].metadata
    if rules["choices"] and value not in rules["choices"]:
        raise UserError(f"{where}: {name} cannot be {value!r}. Use one of {', '.join(rules['choices'])}.")
    if isinstance(value, int | float):
        for words, bound, holds in (
            ("at least", rules["least"], lambda bound: value >= bound),
            ("above", rules["above"], lambda bound: value > bound),
            ("below", rules["below"], lambda bound: value < bound),
        ):
            if bound is not None and not holds(bound):
                raise UserError(f"{where}: {name} is {value}, but must be {words} {bound}.")


def _check_url(path: str, where: str) -> None:
    if is_url(path):
        try:
            Location.parse(path)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None


def setting_value(name: str, value: Any, where: str) -> Any:
    """`value`, which is text from a command line or anything from YAML, in the setting's own type and range."""
    declared: Any = SETTINGS[name].type
    kinds = typing.get_args(declared) if isinstance(declared, types.UnionType) else (declared,)
    kind, container = kinds[0], typing.get_origin(kinds[0])
    if container is dict:
        return _variables(value, f"{where}: {name}")
    if value is None or (isinstance(value, str) and value.lower() in ("null", "none", "~")):
        if type(None) in kinds or container is list:
            return [] if container is list else None
        if kind is not str or value is None:
            raise UserError(f"{where}: {name} needs a value.")
    if name in _IN_BUCKETS:
        refuse_credentials(str(value), f"{where}: {name}")
    stays_auto = kinds[1:] == (str,)  # Declared as `int | str` or `bool | str`.
    may_be_auto = stays_auto or SETTINGS[name].metadata["may_be_auto"]
    if may_be_auto and value == "auto":
        return value
    item_kind = typing.get_args(kind)[0] if container else kind
    try:
        converted: Any = _list(item_kind, value, name) if container else _scalar(kind, value)
    except (ValueError, KeyError, ArithmeticError):
        expected = _KINDS[item_kind] + (" or auto" if may_be_auto else "")
        expected += ", or a list of such" if container else ""
        raise UserError(f"{where}: {name} must be {expected}, not {value!r}.") from None
    if kind is str:
        converted = {c.lower(): c for c in SETTINGS[name].metadata["choices"]}.get(converted.lower(), converted)
    if name == "model.hybrid_layer_pattern":
        converted = expanded(converted)
    if name in HOME_RELATIVE:
        converted = [os.path.expanduser(path) for path in converted] if container else os.path.expanduser(converted)
    for item in converted if container else [converted]:
        _check_range(name, item, where)
        if name in _IN_BUCKETS:
            _check_url(name_and_path(item)[1], f"{where}: {name}")
    return converted


def flatten(document: dict[str, Any], where: str, read: Callable[[str, Any, str], Any] = setting_value) -> Values:
    """The settings of one file. They sit in sections or, like overrides, stand bare."""
    values: Values = {}
    for section, content in document.items():
        is_section = section in SECTIONS and not (section in BARE_NAMES and isinstance(content, str))
        if is_section and not isinstance(content, dict | None):
            raise UserError(f"{where}: {section} is a section, and holds indented `key: value` lines.")
        entries = {f"{section}.{k}": v for k, v in (content or {}).items()} if is_section else {section: content}
        for written, value in entries.items():
            name = setting_name(str(written), where)
            if name in values:
                raise UserError(f"{where}: {name} is given twice. Remove one.")
            values[name] = read(name, value, where)
    return values
