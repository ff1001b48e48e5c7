"""Writing one file of a checkpoint, and a whole run from imported weights."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from primus_hybrid.checkpoint.reader import Checkpoint
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config import Config, config_yaml
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import WEIGHT, Manifest, commit, file_record
from primus_hybrid.run.files import UNFINISHED, flush, needs_a_person, write_atomically, write_error
from primus_hybrid.shapes import ModelShape
from primus_hybrid.shapes.optimizer import ADAMW

IMPORT_FILE_BYTES = 1 << 28
IMPORT_THREADS = 3


@dataclass
class TensorShard:
    """A run of values, from `start` in the flattened `region` of the tensor `name`."""

    name: str
    region: Region
    start: int
    values: dict[str, Tensor]
    """The run of the weight, and of each part of its optimizer's state."""

    @property
    def saved_bytes(self) -> int:
        return sum(4 * values.numel() for values in self.values.values())


def write_file(run: RunFolder, step: int, number: int, shards: list[TensorShard]) -> dict[str, dict[str, Any]]:
    """Writes shards on the host into the step's unfinished folder, and gives the file's entry for the manifest."""
    tensors = {f"{kind}/{shard.name}": values.float() for shard in shards for kind, values in shard.values.items()}
    for name, values in tensors.items():
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise RunError(f"{name} is not finite, so step {step} was not saved. Earlier checkpoints are untouched.")
    path = run.step_folder(step, UNFINISHED) / f"part_{number:05d}.safetensors"
    runs = {shard.name: (shard.region.offset, shard.region.shape, shard.start) for shard in shards}
    try:
        path.parent.mkdir(exist_ok=True)
        save_file(tensors, path, {"runs": json.dumps(runs)})
        # safetensors makes its files private. Whoever may read the folder may read this.
        path.chmod(path.parent.stat().st_mode & 0o666)
        flush(path)
    except (OSError, SafetensorError) as error:
        message = f"Cannot write {path}: {error}. Earlier checkpoints are untouched."
        remedy = " Free some space or mend the folder, and run the same command again." if needs_a_person(error) else ""
        raise write_error(error, message + remedy) from None
    return {path.name: file_record(path)}


def _in_files(shards: Iterable[TensorShard]) -> Iterator[list[TensorShard]]:
    """A file ends with the shard that fills it."""
    file, size = [], 0
    for shard in shards:
        file.append(shard)
        size += shard.saved_bytes
        if size >= IMPORT_FILE_BYTES:
            yield file
            file, size = [], 0
    if file:
        yield file


def _write_run(run: RunFolder, config: Config, manifest: Manifest, shards: Iterable[TensorShard]) -> None:
    """A few files are in memory at a time, each of them written and hashed by a thread of its own."""
    run.checkpoints_folder.mkdir(parents=True, exist_ok=True)
    files: list[Future[dict[str, dict[str, Any]]]] = []
    with ThreadPoolExecutor(IMPORT_THREADS) as threads:
        for number, own in enumerate(_in_files(shards)):
            if number >= IMPORT_THREADS:
                files[-IMPORT_THREADS].result()
            files.append(threads.submit(write_file, run, manifest.step, number, own))
    for file in files:
        manifest.files |= file.result()
    write_atomically(run.config_file, config_yaml(config))
    commit(run, manifest)


def write_imported_run(
    folder: Path, config: Config, tensors: Iterable[tuple[str, Tensor]], origins: list[str] | None = None
) -> None:
    """Makes `folder` a run whose step 0 holds these weights."""
    missing = ModelShape.from_model(config.model).tensors()

    def shards() -> Iterator[TensorShard]:
        for name, tensor in tensors:
            if name not in missing or tuple(tensor.shape) != missing.pop(name).shape:
                raise UserError(f"The model has no place for {name} of shape {tuple(tensor.shape)}.")
            yield TensorShard(name, Region.whole(tuple(tensor.shape)), 0, {WEIGHT: tensor.float().flatten().clone()})
        if missing:
            raise UserError(f"The weights lack {next(iter(missing))} and {len(missing) - 1} more tensors.")

    _write_run(RunFolder(folder), config, Manifest(step=0, origins=origins), shards())


def write_copy(folder: Path, config: Config, checkpoint: Checkpoint) -> None:
    """Makes `folder` a run that holds this checkpoint in our format, with AdamW's state if it has that."""

    def shards() -> Iterator[TensorShard]:
        for name, spec in tqdm(checkpoint.specs.items(), "Writing", unit="tensor", disable=None, leave=False):
            whole = Region.whole(spec.shape)
            kinds = (WEIGHT, *ADAMW.states) if checkpoint.has_state(name) else (WEIGHT,)
            # Each run but the last fills a file, which can hold only one run of a tensor.
            length = math.ceil(IMPORT_FILE_BYTES / (4 * len(kinds)))
            for start in range(0, whole.size, length):
                count = min(length, whole.size - start)
                values = {kind: checkpoint.read_run(name, kind, whole, start, count) for kind in kinds}
                yield TensorShard(name, whole, start, values)

    _write_run(RunFolder(folder), config, dataclasses.replace(checkpoint.manifest, files={}), shards())
