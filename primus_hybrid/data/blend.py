"""The words of `train_data_path`: sources, their names and their weights."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import takewhile
from pathlib import Path
from typing import Any

from primus_hybrid import log
from primus_hybrid.bucket import Location, Outage, is_url
from primus_hybrid.data.formats import without_ending
from primus_hybrid.data.paths import expanded
from primus_hybrid.data.storage import Place, absolute, glob_in_bucket, is_there, place_of
from primus_hybrid.errors import UserError

PYDOC = "builtin:pydoc"
_NAME = r"[\w.+-]+"
_PARTS = ("name", "weight", "path")


@dataclass(frozen=True)
class Source:
    name: str
    paths: tuple[str, ...]
    weight: Fraction | None
    is_named: bool = False

    def __str__(self) -> str:
        return self.name if self.is_named else self.paths[0]


def exists(path: str) -> bool:
    """On a disk, as a file, a folder or a Megatron prefix."""
    return any(os.path.exists(os.path.expanduser(path) + ending) for ending in ("", ".idx", ".bin"))


def is_glob(path: str) -> bool:
    return glob.has_magic(path) and not exists(path)


def root_of(path: str) -> Path:
    """The path itself, or the folder in which a glob begins."""
    parts = expanded(path).parts
    return Path(*(takewhile(lambda part: not glob.has_magic(part), parts) if is_glob(path) else parts))


def root_place(path: str) -> Place:
    """`root_of`, for a path that may be a URL."""
    if not is_url(path):
        return root_of(path)
    location = Location.parse(path)
    return Location(location.bucket, "/".join(takewhile(lambda it: not glob.has_magic(it), location.key.split("/"))))


def matches(pattern: str) -> list[str]:
    if is_url(pattern):
        found = glob_in_bucket(Location.parse(pattern)) or glob_in_bucket(Location.parse(f"{pattern}.idx"))
        return list(map(str, found))
    pattern = os.path.expanduser(pattern)
    return glob.glob(pattern, recursive=True) or glob.glob(f"{pattern}.idx", recursive=True)


def name_and_path(word: str) -> tuple[str | None, str]:
    """`lang=en` is a path where there is such a folder."""
    named = re.fullmatch(rf"({_NAME})=(.+)", word, re.S)
    if not named or exists(word) or (glob.has_magic(word) and matches(word)):
        return None, word
    return named[1], os.path.expanduser(named[2])


def may_be_data(word: str) -> bool:
    """Asks no bucket."""
    path = name_and_path(word)[1]
    return path == PYDOC or is_url(path) or exists(path) or (glob.has_magic(path) and bool(matches(path)))


def leads_to_data(word: str) -> bool:
    """A bucket that this machine cannot read may be open to the nodes, so it gets only a warning."""
    path = name_and_path(word)[1]
    if not is_url(path):
        return may_be_data(word)
    try:
        if is_glob(path):
            return bool(matches(path))
        return any(is_there(place_of(path.rstrip("/") + ending)) for ending in ("", ".idx", ".bin"))
    except (Outage, UserError) as error:
        log.warn(f"The data is not checked. {error}")
        return True


def short_name(path: str, depth: int = 1) -> str:
    parts = Path(absolute(root_place(path.removeprefix("builtin:")))).parts[1:]
    return re.sub(r"[^\w.+-]", "_", without_ending("-".join(parts[-depth:]))) or "data"


def _as_weight(word: str) -> Fraction | None:
    try:
        return Fraction(str(float(word)))
    except ValueError:
        return None


def _with_distinct_names(sources: list[Source]) -> list[Source]:
    """Unnamed sources that end alike are told apart by their folders, or else by their places."""
    for depth in (2, 3, 0):
        uses = Counter(source.name for source in sources)
        for at, source in enumerate(sources):
            if uses[source.name] > 1 and not source.is_named:
                name = short_name(source.paths[0], depth) if depth else f"{short_name(source.paths[0])}-{at + 1}"
                sources[at] = replace(source, name=name)
    for name, count in Counter(source.name for source in sources).items():
        if count > 1:
            raise UserError(f"Two sources are named {name}. Put one source's paths side by side, after one weight.")
    return sources


def parse_blend(words: Sequence[str]) -> list[Source]:
    """`[WEIGHT] [NAME=]PATH ...`. Paths that follow each other under one name are one source."""
    if not words:
        raise UserError("No data path was given.")
    shown = " ".join([*words[:12], "..."] if len(words) > 12 else words)
    unclear = UserError(f"Cannot read the blend {shown}. Give paths alone, or a weight before every source.")
    weighted = any(_as_weight(word) is not None and not Path(word).exists() for word in words)
    found: list[tuple[str | None, list[str], Fraction | None]] = []
    weight = None
    for word in words:
        name, path = name_and_path(word)
        if weight is None and name and found and found[-1][0] == name:
            found[-1][1].append(path)
        elif weighted and weight is None:
            weight = _as_weight(word)
            if weight is None:
                raise unclear
        else:
            found.append((name, [path], weight))
            weight = None
    if weight is not None:
        raise unclear
    weights = [weight or 0 for *_, weight in found]
    if weighted and (min(weights) < 0 or max(weights) == 0):
        raise UserError(f"The blend {shown} needs weights of zero or more, and one above zero.")
    return _with_distinct_names(
        [Source(name or short_name(paths[0]), tuple(paths), weight, bool(name)) for name, paths, weight in found]
    )


def _spelt_out(entry: dict, taken: set[str], where: str) -> list[Any]:
    if unknown := [key for key in entry if key not in _PARTS]:
        raise UserError(f"{where}: a source has no key {unknown[0]!r}. It has {', '.join(_PARTS)}.")
    paths = entry["path"] if isinstance(entry.get("path"), list) else [entry.get("path")]
    if not paths or not all(isinstance(path, str | int | os.PathLike) and str(path) for path in paths):
        raise UserError(f"{where}: a source needs a path, which is a file, a folder, a glob or a list of those.")
    own = short_name(str(paths[0]))
    name = str(entry.get("name", own))
    if "name" not in entry and own in taken:
        name = f"{own}-{len(taken) + 1}"
    if not re.fullmatch(_NAME, name) or name in taken:
        raise UserError(f"{where}: each source needs a name of its own, of letters, digits and ._+-, not {name!r}.")
    taken.add(name)
    if "weight" in entry and _as_weight(str(entry["weight"])) is None:
        raise UserError(f"{where}: the weight of {name} must be a number, not {entry['weight']!r}.")
    return [*([entry["weight"]] if "weight" in entry else []), *(f"{name}={path}" for path in paths)]


def as_words(written: list | tuple | dict, where: str) -> list[Any]:
    """YAML's longer forms as plain words: a list of paths, `{name, weight, path}`, or sources by their names."""
    if isinstance(written, dict):
        by_name = [{"name": name} | (it if isinstance(it, dict) else {"path": it}) for name, it in written.items()]
        written = [written] if "path" in written else by_name
    words: list[Any] = []
    taken: set[str] = set()
    for item in written:
        entry = {"path": item} if isinstance(item, list) else item
        words += _spelt_out(entry, taken, where) if isinstance(entry, dict) else [item]
    return words
