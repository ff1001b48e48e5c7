"""Reading and writing YAML, within limits that make a runaway file fail at once."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from primus_hybrid.errors import UserError
from primus_hybrid.run.folder import CONFIG_BEGINS

MAX_FILE_BYTES = 1 << 20
MAX_SAVED_BYTES = 64 << 20
"""For a config that we wrote, which spells out every path of a blend."""
MAX_NESTING = 32
MAX_VALUES = 100_000
"""After aliases are expanded. A file that is long enough to spell out more may have more."""
MAX_FILES = 64
"""Files that one config may build on, through `defaults` or `extends`."""
HYDRA_VARIABLE = re.compile(r"\$\{oc\.env:([^,}]+)(?:, *([^}]*))?\}")
PRIMUS_VARIABLE = re.compile(r"\$\{([^:}]+)(?::([^}]*))?\}")
PASSED_ON = ("environment", "hardware.environment", "env")
"""The keys that hold variables for the run, in our files and in Primus's."""


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, _ in node.value:
            if isinstance(name, yaml.ScalarNode):
                if name.value in seen:
                    raise _problem(f"{name.value} is given twice", name.start_mark)
                seen.add(name.value)
        return super().construct_mapping(node, deep)


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _check_limits(source: bytes | str) -> None:
    """Walks the parser's events, so that nothing is built or expanded before it is known to be small."""
    anchors: dict[str | None, tuple[int, int]] = {}  # values and depth under each anchor
    open_nodes: list[list[Any]] = []  # anchor, values before it, and the deepest level reached inside it
    values, most = 0, max(MAX_VALUES, len(source) // 4)
    for event in yaml.parse(source, _Loader):
        depth = len(open_nodes)
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == node[0] for node in open_nodes):
                raise _problem("an alias refers to itself", event.start_mark)
            size, height = anchors.get(event.anchor, (1, 0))
            values, depth = values + size, depth + height
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, depth + 1])
            values, depth = values + 1, depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = open_nodes.pop()
            anchors[anchor] = values - before, depth - len(open_nodes)
        else:
            values += 1
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if depth > MAX_NESTING or values > most:
            problem = f"over the limit of {MAX_NESTING} levels or {most:,} values, aliases expanded"
            raise _problem(problem, event.start_mark)


def parse_yaml(source: bytes | str, where: str) -> Any:
    try:
        _check_limits(source)
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}. Correct the YAML.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{where}: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    except ValueError as error:
        raise UserError(f"{where}: {error}. Put that value in quotes.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            limit = MAX_SAVED_BYTES if file.peek().startswith(CONFIG_BEGINS) else MAX_FILE_BYTES
            source = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(source) > limit:
        raise UserError(f"{path} is over the limit of {limit >> 20} MiB for a config file.")
    values = parse_yaml(source, str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. A config is YAML of `key: value` lines, as --dry-run prints.")
    return values


def substitute(value: Any, variable: re.Pattern[str], path: Path | str) -> Any:
    """Puts in environment variables, or their defaults. The result stays text until the schema gives it a type.

    Variables that a file passes on to the run stay references, because they may be secrets and a config is saved.
    """

    def look_up(match: re.Match[str]) -> str:
        text = os.environ.get(match[1], match[2])
        if text is None:
            raise UserError(f"{path} uses {match[0]}, but {match[1]} is not set. Export it, or give a default.")
        return text

    if isinstance(value, dict):
        return {name: item if name in PASSED_ON else substitute(item, variable, path) for name, item in value.items()}
    if isinstance(value, list):
        return [substitute(item, variable, path) for item in value]
    return variable.sub(look_up, value) if isinstance(value, str) else value


def passed_on(name: str, value: str) -> str:
    """The value that a config gives a variable of the run, with its references read now."""
    return substitute(value, HYDRA_VARIABLE, f"The config's {name}")


def as_hydra_variables(text: str) -> str:
    """Rewrites Primus's `${NAME:default}` as our `${oc.env:NAME,default}`."""

    def rewritten(match: re.Match[str]) -> str:
        default = "" if match[2] is None else f",{match[2]}"
        return f"${{oc.env:{match[1]}{default}}}"

    return PRIMUS_VARIABLE.sub(rewritten, text)


class Ancestry:
    """Reads the files that one config builds on, and refuses a cycle or a flood of them."""

    def __init__(self) -> None:
        self.count = 0

    def read(self, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
        if any(path.resolve() == child.resolve() for child in children):
            raise UserError(f"{' -> '.join(map(str, (*children, path)))} is a cycle. Remove one of these references.")
        self.count += 1
        if self.count > MAX_FILES:
            raise UserError(f"{children[0]} builds on more than {MAX_FILES} files, which is the limit.")
        return read_yaml(path)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)
