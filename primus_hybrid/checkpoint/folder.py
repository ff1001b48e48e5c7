"""The folders under `checkpoints/`: their names, their manifest, and how they appear and go away atomically.

A folder named `step_N` is always whole. It is written as `step_N.partial` and renamed, and renamed again before it is
removed.
"""

import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_hybrid.errors import UserError

FORMAT_VERSION = 1
WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
MANIFEST = "manifest.json"
UNFINISHED = ".partial"


class DamagedCheckpoint(UserError):
    pass


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def file_record(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass
class Manifest:
    step: int
    optimizer_steps: int | None = None
    """Updates that AdamW has made; None when the checkpoint holds weights only."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the training data and the tokenizer."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    simulated: bool = False
    """Saved on a simulated GPU, so the values are no model. Only such a manifest holds the key."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            values = dict(json.loads((folder / MANIFEST).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {MANIFEST} is missing or cut short.") from None
        version = values.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}, newer than this release reads. Upgrade.")
        if values.pop("sha256", None) != _digest(values) or any(Path(name).name != name for name in values["files"]):
            raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {MANIFEST} was altered.")
        return cls(**values)

    def write(self, folder: Path) -> None:
        values = dataclasses.asdict(self)
        if not self.simulated:
            del values["simulated"]
        write_atomically(folder / MANIFEST, json.dumps(values | {"sha256": _digest(values)}, indent=1) + "\n")

    def verify(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the files."""
        for name, expected in sorted(self.files.items())[rank::ranks]:
            if not (folder / name).is_file():
                raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {name} is missing.")
            if (found := file_record(folder / name)) != expected:
                cause = "was altered" if found["bytes"] >= expected["bytes"] else "is truncated"
                raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {name} {cause}.")


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + UNFINISHED)
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def step_folder(run_dir: Path, step: int, suffix: str = "") -> Path:
    return run_dir / "checkpoints" / f"step_{step:08d}{suffix}"


def saved_steps(run_dir: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d{8,})", path.name) for path in (run_dir / "checkpoints").glob("step_*"))
    return sorted(int(name[1]) for name in names if name)


def commit(run_dir: Path, manifest: Manifest) -> None:
    draft = step_folder(run_dir, manifest.step, UNFINISHED)
    manifest.write(draft)
    draft.rename(step_folder(run_dir, manifest.step))
    flush(draft.parent)


def prune(run_dir: Path, keep_last: int, is_milestone: Callable[[int], bool]) -> None:
    for step in saved_steps(run_dir)[:-keep_last]:
        if not is_milestone(step):
            shutil.rmtree(step_folder(run_dir, step).rename(step_folder(run_dir, step, UNFINISHED)))


def remove_unfinished(run_dir: Path) -> None:
    for folder in (run_dir / "checkpoints").glob(f"step_*{UNFINISHED}"):
        shutil.rmtree(folder)


def set_aside(run_dir: Path, step: int) -> Path:
    """Frees a damaged checkpoint's name, and keeps what is left of it."""
    target = step_folder(run_dir, step, ".damaged")
    while target.exists():
        target = target.with_name(target.name + "_")
    return step_folder(run_dir, step).rename(target)
