"""What it means when a setting differs between two launches of a run, or between its nodes."""

import json
from typing import Any

from primus_hybrid.config.keys import FIXED
from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.layers import Values
from primus_hybrid.config.schema import SETTINGS, Config, bare_name, is_path, on_change

Changes = dict[str, tuple[Any, Any]]
"""The value before and the value now, by dotted name."""


def is_fixed(name: str) -> bool:
    """Whether no other value is allowed. A path may be another if its content is the same."""
    return on_change(name) == FIXED and not is_path(name)


def comparable(config: Config) -> Values:
    """The settings that say something about the run. Stage marks belong to the layout."""
    pattern = config.model.hybrid_layer_pattern
    unused = {f"model.{option}" for option in unused_options(pattern)}
    values = {
        name: value
        for name, value in config.values().items()
        if SETTINGS[name].metadata["is_reported"] and name not in unused and not name.startswith("annotation.")
    }
    if config.data.long_conversations == "auto":  # Both give the same samples.
        values["data.long_conversations"] = "cut"
    return values | {"model.hybrid_layer_pattern": pattern.replace("|", "")}


def changes_between(before: Config, now: Config) -> Changes:
    old, new = comparable(before), comparable(now)
    changed = {name: (old[name], value) for name, value in new.items() if old.get(name, value) != value}
    # Another profile or preset stands for all of its values.
    if "hardware.profile" in changed:
        return {name: pair for name, pair in changed.items() if name == "hardware.profile" or "hardware." not in name}
    return changed


def shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:150]}...{text[-40:]}"


def described(changes: Changes) -> str:
    return "; ".join(f"{bare_name(name)} was {shown(old)} and is {shown(new)}" for name, (old, new) in changes.items())
