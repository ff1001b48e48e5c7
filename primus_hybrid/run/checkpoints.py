"""The folders under `checkpoints/`: their names, their manifest, and how they appear and go away atomically.

A folder named `step_N` is always whole. It is written as `step_N.partial` and renamed, and renamed again before it is
removed.
"""

import dataclasses
import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from primus_hybrid import log
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run.files import UNFINISHED, flush, write_atomically
from primus_hybrid.run.folder import DAMAGED, RunFolder
from primus_hybrid.run.metrics import Record
from primus_hybrid.run.remote import CHECKPOINT_FILE, MANIFEST, TIMED

FORMAT_VERSION = 2
WEIGHT = "weight"
TIMED_KEPT = 2
"""Of the checkpoints that the clock asked for, so that a default cannot fill the disk."""
BLOCKS = 16
"""A file is hashed in this many blocks, so that more ranks than wrote it can share the work of verifying."""


class DamagedCheckpoint(UserError):
    pass


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _block(size: int, index: int, blocks: int) -> range:
    return range(size * index // blocks, size * (index + 1) // blocks, 1 << 20)


def _hash(path: Path, block: range) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        file.seek(block.start)
        for start in block:
            digest.update(file.read(min(block.step, block.stop - start)))
    return digest.hexdigest()


def file_record(path: Path) -> dict[str, Any]:
    size = path.stat().st_size
    return {"bytes": size, "sha256": [_hash(path, _block(size, index, BLOCKS)) for index in range(BLOCKS)]}


class Handover(TypedDict, total=False):
    step: int
    """The last that Primus made."""
    samples: int
    """Those that it had used by then."""
    differences: list[str]
    """What Primus did that a run here does not."""
    unknown_decay_style: str


@dataclass
class Manifest:
    step: int
    optimizer_steps: int | None = None
    """Updates that the optimizer has made; None when the checkpoint holds weights only."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the training data, the tokenizer and any teacher."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    simulated: bool = False
    """Saved on a simulated GPU, so the values are no model. Only such a manifest holds the key."""
    samples: int | None = None
    """The data position. In format 1 it is the step times the global batch."""
    record: Record | None = None
    """The step's line of metrics, which is written after the save and its validation."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that decide the losses, as they were at this step. Anyone may edit `config.yaml`."""
    data: dict[str, Any] | None = None
    """Where each source stands, as `data.position.DataState` saves it. Format 1 had one blend from start to end."""
    origins: list[str] | None = None
    """Sentences on where the weights came from, before this run's own steps. Format 1 does not say."""
    late_starts: dict[str, int] = field(default_factory=dict)
    """For a tensor that was frozen once, the updates that came before its state began. Left out when it is empty."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The states of a program's callbacks, by their names. Left out when it is empty."""
    revision: int = 0
    """Which corrections of the losses the release that saved it had, as `training.corrections` counts them."""
    primus: Handover = field(default_factory=Handover)
    """Left out unless the run began in Primus."""

    @property
    def primus_steps(self) -> int:
        return self.primus.get("step", 0)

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
        for name in ("simulated", "late_starts", "callbacks", "revision", "primus"):
            if not values[name]:
                del values[name]
        write_atomically(folder / MANIFEST, json.dumps(values | {"sha256": _digest(values)}, indent=1) + "\n")

    @property
    def digest(self) -> str:
        return _digest(dataclasses.asdict(self))[:16]

    def _share(self, rank: int, ranks: int) -> Iterator[tuple[str, range, str]]:
        """Consecutive blocks, about the same number of bytes for each rank."""
        total, before = sum(entry["bytes"] for entry in self.files.values()), 0
        for name, entry in sorted(self.files.items()):
            digests = [entry["sha256"]] if isinstance(entry["sha256"], str) else entry["sha256"]
            for index, digest in enumerate(digests):
                block = _block(entry["bytes"], index, len(digests))
                if (before + (block.start + block.stop) // 2) * ranks // (total + 1) == rank:
                    yield name, block, digest
            before += entry["bytes"]

    def verify(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the files."""
        for name, block, digest in self._share(rank, ranks):
            path = folder / name
            if not path.is_file():
                raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {name} is missing.")
            missing = self.files[name]["bytes"] - path.stat().st_size
            if missing or _hash(path, block) != digest:
                cause = "is truncated" if missing > 0 else "was altered"
                raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {name} {cause}.")


def commit(run: RunFolder, manifest: Manifest, by_clock: bool = False) -> None:
    draft = run.step_folder(manifest.step, UNFINISHED)
    if absent := [name for name in manifest.files if not (draft / name).is_file()]:
        raise RunError(f"{absent[0]} was written, but is not in {draft}. All nodes must share run_dir.")
    if by_clock:
        (draft / TIMED).touch()
    manifest.write(draft)
    draft.rename(run.step_folder(manifest.step))
    flush(draft.parent)
    if manifest.step:
        write_atomically(run.last_save_file, f"{manifest.step}\n")


def is_complete(folder: Path) -> bool:
    """Whether all its files are there at their sizes. Their content is not read."""
    try:
        files = Manifest.read(folder).files
        return all((folder / name).stat().st_size == entry["bytes"] for name, entry in files.items())
    except (DamagedCheckpoint, FileNotFoundError):
        return False


def is_timed(run: RunFolder, step: int) -> bool:
    return (run.step_folder(step) / TIMED).exists()


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_steps: Sequence[int]
    retain_interval: int | None

    def is_milestone(self, step: int) -> bool:
        return step in self.keep_steps or bool(self.retain_interval and step % self.retain_interval == 0)

    def stale(self, steps: list[int], is_timed: Callable[[int], bool]) -> list[int]:
        """Those of the sorted steps that need not be kept."""
        superseded = [step for step in steps if is_timed(step)][:-TIMED_KEPT]
        older = [step for step in steps if step not in superseded][: -self.keep_last] if self.keep_last else []
        return [step for step in sorted({*older, *superseded}) if not self.is_milestone(step)]

    def stale_in(self, run: RunFolder) -> list[int]:
        return self.stale(run.saved_steps(), lambda step: is_timed(run, step))


@functools.cache
def _note_spared(step: int) -> None:
    log.note(f"the checkpoint of step {step} is kept, because its folder holds other files.")


def prune(run: RunFolder, steps: list[int]) -> None:
    for step in steps:
        folder = run.step_folder(step)
        if all(CHECKPOINT_FILE.fullmatch(path.name) for path in folder.iterdir()):
            shutil.rmtree(folder.rename(run.step_folder(step, UNFINISHED)))
        else:
            _note_spared(step)


def remove_unfinished(run: RunFolder) -> None:
    for folder in run.checkpoints_folder.glob(f"step_*{UNFINISHED}"):
        shutil.rmtree(folder, ignore_errors=True)  # The uploader may be pruning it.


def set_aside(run: RunFolder, step: int) -> Path:
    """Frees a damaged checkpoint's name, and keeps what is left of it."""
    target = run.step_folder(step, DAMAGED)
    while target.exists():
        target = target.with_name(target.name + "_")
    return run.step_folder(step).rename(target)
