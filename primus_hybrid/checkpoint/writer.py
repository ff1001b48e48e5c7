"""Writing one file of a checkpoint, and a whole run from imported weights."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config import Config, config_yaml
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import WEIGHT, Manifest, commit, file_record
from primus_hybrid.run.files import UNFINISHED, flush, needs_a_person, write_atomically, write_error
from primus_hybrid.shapes import ModelShape

IMPORT_FILE_BYTES = 1 << 29


@dataclass
class TensorShard:
    """A run of values, from `start` in the flattened `region` of the tensor `name`."""

    name: str
    region: Region
    start: int
    values: dict[str, Tensor]
    """The run of the weight, and of each part of its optimizer's state."""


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


def write_imported_run(
    folder: Path, config: Config, tensors: Iterable[tuple[str, Tensor]], origins: list[str] | None = None
) -> None:
    """Makes `folder` a run whose step 0 holds these weights, one tensor in memory at a time plus one file's worth."""
    missing = ModelShape.from_model(config.model).tensors()
    run, manifest = RunFolder(folder), Manifest(step=0, origins=origins)
    run.checkpoints_folder.mkdir(parents=True, exist_ok=True)
    pending: list[TensorShard] = []
    pending_bytes = 0
    for name, tensor in tensors:
        if name not in missing or tuple(tensor.shape) != missing.pop(name).shape:
            raise UserError(f"The model has no place for {name} of shape {tuple(tensor.shape)}.")
        pending.append(
            TensorShard(name, Region.whole(tuple(tensor.shape)), 0, {WEIGHT: tensor.float().flatten().clone()})
        )
        pending_bytes += 4 * tensor.numel()
        if pending_bytes >= IMPORT_FILE_BYTES or not missing:
            manifest.files |= write_file(run, 0, len(manifest.files), pending)
            pending, pending_bytes = [], 0
    if missing:
        raise UserError(f"The weights lack {next(iter(missing))} and {len(missing) - 1} more tensors.")
    write_atomically(run.config_file, config_yaml(config))
    commit(run, manifest)
