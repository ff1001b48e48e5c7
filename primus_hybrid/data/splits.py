"""Which split a file belongs to by its name, as in a folder from the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from primus_hybrid.units import some

_SPLITS = {"test": "test|testing|eval|evaluation", "validation": "validation|valid|val|dev", "train": "train|training"}
"""The words by which the `datasets` library knows a file's split."""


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


def beside_training(names: Sequence[str | Path]) -> list[str]:
    """A warning where all splits are named together, as happens when a shell has expanded a glob."""
    splits = {name: split_of(os.path.basename(name)) for name in map(os.path.normpath, names)}
    held_out = [name for name, split in splits.items() if split not in (None, "train")]
    said = f"By their names, these are not of the training split, but they are read with it: {some(held_out)}."
    return [said] * bool(held_out and "train" in splits.values())
