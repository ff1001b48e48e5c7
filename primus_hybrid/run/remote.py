"""A run in a bucket: which of a folder's files it holds, and reading them.

It has the layout of the folder. A bucket cannot rename, so a checkpoint is whole once its manifest is there.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from primus_hybrid import log
from primus_hybrid.bucket import Location
from primus_hybrid.errors import UserError
from primus_hybrid.run.files import write_atomically
from primus_hybrid.scratch import default_cache_dir

MANIFEST = "manifest.json"
TIMED = "timed"
"""An empty file in a checkpoint that only the clock asked for."""
CHECKPOINT_FILE = re.compile(rf"manifest\.json|{TIMED}|part_\d+\.safetensors")
RUN_FILE = re.compile(
    r"config\.yaml|metrics\.jsonl|data_sources\.txt|wandb_id|tokenizer/\w[\w.-]*(?<!\.partial)"
    r"|earlier_configs/step_\d+\.yaml|attempts/attempt_\d+\.json"
)
"""What goes with the checkpoints, by its path from the run's folder."""
_OF_A_STEP = re.compile(rf"checkpoints/step_(\d{{8,}})/({CHECKPOINT_FILE.pattern})")
FILES_AT_ONCE = 4


def step_key(step: int, name: str) -> str:
    return f"checkpoints/step_{step:08d}/{name}"


class RemoteRun:
    """As it was when this was made."""

    def __init__(self, place: Location) -> None:
        self.place, self.objects = place, place.list()
        self.run_files = [key for key in self.objects if RUN_FILE.fullmatch(key)]
        self.files_of: dict[int, list[str]] = {}
        """For each step, whole or not, the names of its files."""
        for match in filter(None, map(_OF_A_STEP.fullmatch, self.objects)):
            self.files_of.setdefault(int(match[1]), []).append(match[2])
        self.saved_steps = sorted(step for step, names in self.files_of.items() if MANIFEST in names)

    def is_timed(self, step: int) -> bool:
        return TIMED in self.files_of.get(step, ())

    def download(self, targets: dict[str, Path]) -> None:
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(lambda key: (self.place / key).download(targets[key], self.objects[key]), targets))

    def download_files(self, keys: Iterable[str], folder: Path) -> None:
        self.download({key: folder / key for key in keys})


def copy_of(place: Location) -> Path:
    """The folder in the cache that stands for the run."""
    digest = hashlib.sha256(str(place).encode()).hexdigest()[:16]
    return default_cache_dir() / "runs" / digest / str(place).rpartition("/")[2]


def _locked(copy: Path) -> FileLock:
    copy.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(copy.parent / ".lock")


def _is_manifest(key: str) -> bool:
    return key.startswith("checkpoints/")


def refresh_copy(place: Location, copy: Path) -> None:
    """Brings all but the tensors up to date, and drops the steps that the bucket no longer has."""
    with _locked(copy):
        remote, index = RemoteRun(place), copy.parent / ".e-tags.json"
        keys = [*remote.run_files, *(step_key(step, MANIFEST) for step in remote.saved_steps)]
        wanted = {key: remote.objects[key].e_tag for key in keys}
        present = json.loads(index.read_bytes()) if index.exists() else {}
        for key, e_tag in present.items():
            if _is_manifest(key) and wanted.get(key) != e_tag:
                shutil.rmtree((copy / key).parent, ignore_errors=True)
            elif key not in wanted:
                (copy / key).unlink(missing_ok=True)
        changed = [key for key in keys if present.get(key) != wanted[key] or not (copy / key).exists()]
        remote.download_files(changed, copy)
        if wanted != present:
            write_atomically(index, json.dumps(wanted))


def fetch_step(place: Location, copy: Path, step: int) -> None:
    with _locked(copy):
        remote = RemoteRun(place)
        if step not in remote.saved_steps:
            raise UserError(f"{place} no longer has step {step}. Name a step that its run keeps.")
        keys = [step_key(step, name) for name in remote.files_of[step]]
        missing = [key for key in keys if not (copy / key).exists()]
        if missing:
            size = sum(remote.objects[key].size for key in missing)
            log.note(f"Downloading {place}@{step}, {size / 2**30:.2f} GiB, into {copy}.")
            remote.download_files(missing, copy)
