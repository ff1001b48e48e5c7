"""`${NAME}` in a value, where NAME is a setting. All other text stays as it is written."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primus_hybrid.config.schema import BARE_NAMES, SETTINGS
from primus_hybrid.config.values import setting_value
from primus_hybrid.data.blend import as_words

_BRACES = re.compile(r"\$\{([\w.]+)\}")


def _setting(match: re.Match[str]) -> str | None:
    return match[1] if match[1] in SETTINGS else BARE_NAMES.get(match[1])


def names_a_setting(value: Any) -> bool:
    texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    return any(_setting(match) for text in texts for match in _BRACES.finditer(text))


@dataclass(frozen=True)
class Reference:
    """A value that waits for the settings that it names."""

    written: str | list[Any]
    where: str

    def resolve(self, name: str, look_up: Callable[[str], Any]) -> Any:
        def as_text(match: re.Match[str]) -> str:
            other = _setting(match)
            value = look_up(other) if other else match[0]
            return value if isinstance(value, str) else json.dumps(value)

        def filled(item: Any) -> Any:
            return _BRACES.sub(as_text, item) if isinstance(item, str) else item

        value = [filled(item) for item in self.written] if isinstance(self.written, list) else filled(self.written)
        return setting_value(name, value, self.where)


def value_or_reference(name: str, value: Any, where: str) -> Any:
    if name.endswith("_data_path") and isinstance(value, list | dict):
        value = as_words(value, f"{where}: {name}")
    return Reference(value, where) if names_a_setting(value) else setting_value(name, value, where)
