"""Which split a file belongs to by its name, as in a folder from the Hugging Face Hub."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from primus_hybrid.bucket import is_url
from primus_hybrid.data.doubts import TRAIN_ON_HELD_OUT, Doubt
from primus_hybrid.data.formats import file_format, without_ending
from primus_hybrid.units import some

_SPLITS = {"test": "test|testing|eval|evaluation", "validation": "validation|valid|val|dev", "train": "train|training"}
"""The words by which the `datasets` library knows a file's split."""
HELD_OUT = ("test", "validation")
_SPLIT_WORDS = frozenset("|".join(_SPLITS.values()).split("|"))
_ALSO_TOPICS = frozenset({"dev", "testing", "evaluation", "training"})
"""As in `web-dev` and `dog-training`."""
_FILLERS = frozenset({"split", "set", "data", "dataset", "part", "shard", "chunk", "of", "text", "document", "v"})
_HASHED_SHARD = re.compile(r"-\d+-of-\d+-[0-9a-f]+$")
"""The end of a name such as `test-00000-of-00001-2a1df75c`, which older versions of `push_to_hub` wrote."""


def in_usual_words(name: str) -> str:
    """Spells `held_out`, `holdout` and `testset` by the words of splits."""
    name = re.sub(r"(?<![a-z])h[eo]ld[-_ ]?out(?![a-z])", "validation", name.lower())
    return re.sub(r"(?<![a-z])(train|valid|val|dev|test|eval)set(?![a-z])", r"\1_set", name)


def split_of(name: str) -> str | None:
    """A held-out folder holds out all below it, unless it is named after several splits, as `train_test` is."""
    found = None
    *folders, file = name.lower().split("/")
    for part, is_folder in ((file, False), *((folder, True) for folder in reversed(folders))):
        splits = [
            split for split, words in _SPLITS.items() if re.search(rf"(?<![^-._ =\d*])({words})(?![^-._ \d*?[])", part)
        ]
        if splits and found in (None, "train") and not (is_folder and len(splits) > 1 and "train" in splits):
            found = splits[0]
    return found


def _words(part: str) -> tuple[str, ...]:
    """Those of one folder's or file's name that tell it from others."""
    stem = _HASHED_SHARD.sub("", without_ending(part).lower())
    return tuple(word for word in re.findall(r"[^\W\d_]+", stem) if word not in _FILLERS)


def _without_split_words(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in _SPLIT_WORDS)


def _names_a_split(name: str, twins: set[tuple[str, ...]]) -> bool:
    """Whether the split's word is what the name is about."""
    is_one_document = file_format(name) == "text"
    for words in map(_words, name.split("/")):
        rest = _without_split_words(words)
        if rest == words:
            continue
        ends_the_name = words[-1] in _SPLIT_WORDS - _ALSO_TOPICS and not is_one_document
        is_training = "train" in (words[0], words[-1])
        if not rest or rest in twins or ends_the_name or is_training:
            return True
    return False


def _splits_side_by_side(names: Sequence[str]) -> list[str | None]:
    """Where no file is named as a training split, a split's word may be a mere topic."""
    splits = [split_of(name) for name in names]
    if not any(splits):
        return splits
    # Twins differ in the split's word alone, as `wiki.valid` does from `wiki.train` or from `wiki`.
    held_out: set[tuple[str, ...]] = set()
    others: set[tuple[str, ...]] = set()
    for part in {part for name in names for part in name.split("/")}:
        (held_out if split_of(part) in HELD_OUT else others).add(_without_split_words(_words(part)))
    twins = held_out & others
    named = [split if _names_a_split(name, twins) else None for name, split in zip(names, splits, strict=True)]
    return splits if "train" in named else named


def _training_folder(name: str) -> str:
    """The path up to the first folder that is named as a training split, with its slash. Empty if there is none."""
    folder = ""
    for part in name.split("/")[:-1]:
        folder += f"{part}/"
        if split_of(folder) == "train":
            return folder
    return ""


def splits_of(names: Sequence[str]) -> list[str | None]:
    """The split of each of the files that lie together. A training folder gives the files that it would give alone."""
    splits = dict(zip(names, _splits_side_by_side(names), strict=True))
    by_folder: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if folder := _training_folder(name):
            by_folder[folder].append(name.removeprefix(folder))
    for folder, inner_names in by_folder.items():
        for name, split in zip(inner_names, splits_of(inner_names), strict=True):
            if split is None and splits[folder + name] in HELD_OUT:
                splits[folder + name] = "train"
    return [splits[name] for name in names]


def named_beside_training(names: Sequence[str | Path]) -> list[Doubt]:
    """A doubt where held-out files are named together with others, as happens when a shell has expanded a glob."""
    paths = [str(name) if is_url(name) else os.path.normpath(name) for name in names if not glob.has_magic(str(name))]
    if len(paths) < 2:
        return []
    parts = [Path(in_usual_words(os.path.abspath(path))).parts for path in paths]
    splits = splits_of([own[-1] for own in parts])
    # A glob such as `hub/*/*` gives paths that part at the splits' folders. Other folders above a path mean nothing.
    if len({own[:-2] for own in parts}) == 1 and len({own[:-1] for own in parts}) > 1:
        splits = splits_of(["/".join(own[-2:]) for own in parts])
    held_out = [path for path, split in zip(paths, splits, strict=True) if split in HELD_OUT]
    if len(held_out) in (0, len(paths)):
        return []
    finding = f"By their names, these are held out, but they are given with the training files: {some(held_out)}."
    return [Doubt(finding, "Leave them out, or name their folder instead.", TRAIN_ON_HELD_OUT)]
