"""The mean of several checkpoints' weights, as a run folder."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from primus_hybrid.checkpoint import Checkpoint, open_checkpoint, write_imported_run
from primus_hybrid.checkpoint.reader import quoted_name
from primus_hybrid.config.changes import changes_between, described, is_fixed
from primus_hybrid.config.schema import CheckpointConfig
from primus_hybrid.convert.destination import check_destination, drafting
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError


def _tokenizer_of(checkpoint: Checkpoint) -> str | None:
    folder = checkpoint.run.tokenizer_folder
    return load_tokenizer(str(folder)).fingerprint if folder.is_dir() else None


def _refuse_unlike(first: Checkpoint, other: Checkpoint) -> None:
    changes = changes_between(first.config, other.config)
    if model := {name: pair for name, pair in changes.items() if name.startswith("model.") and is_fixed(name)}:
        raise UserError(f"{other} is another model than {first}: {described(model)}. Average steps of one model.")
    if _tokenizer_of(first) != _tokenizer_of(other):
        raise UserError(f"{other} has another tokenizer than {first}. Average steps of one model.")


def average(references: Sequence[str], out: Path, overwrite: bool = False) -> tuple[list[str], list[str]]:
    """Holds one tensor of each checkpoint in memory at a time. Gives the checkpoints as `RUN@STEP`, and notes."""
    if len(references) < 2:
        raise UserError("An average needs two checkpoints or more. Give them as RUN@STEP RUN@STEP.")
    check_destination(out, "checkpoint", overwrite)
    first, *others = checkpoints = [open_checkpoint(reference) for reference in references]
    for checkpoint in checkpoints:
        if checkpoint.run.path.resolve().is_relative_to(out.resolve()):
            raise UserError(f"--out {out} holds {checkpoint}. Choose another place.")
        _refuse_unlike(first, checkpoint)
    folders = [checkpoint.folder.resolve() for checkpoint in checkpoints]
    notes = [
        f"{c} is given more than once, and counts each time."
        for c in checkpoints
        if folders.count(c.folder.resolve()) > 1
    ][:1]
    if len({checkpoint.config.training.seed for checkpoint in checkpoints}) > 1:
        notes.append(
            "These runs have different seeds. Unless they began from the same weights, their mean is no model."
        )

    def mean(name: str) -> Tensor:
        total = first.read(name).double()
        for other in others:
            total += other.read(name)
        return total.div_(len(checkpoints)).to(torch.float32)

    named = ", ".join(quoted_name(str(checkpoint)) for checkpoint in checkpoints)
    history = [*checkpoints[-1].history, f"That is the last of the checkpoints whose mean this model is: {named}."]
    config = copy.deepcopy(checkpoints[-1].config)
    config.checkpoint, config.training.earlier_batches = CheckpointConfig(run_dir=str(out)), []
    with drafting(out, "checkpoint", overwrite) as result:
        names = tqdm(first.specs, "Averaging", unit="tensor", disable=None, leave=False)
        write_imported_run(result, config, ((name, mean(name)) for name in names), history)
        if first.run.tokenizer_folder.is_dir():
            shutil.copytree(first.run.tokenizer_folder, result / "tokenizer")
    return [str(checkpoint) for checkpoint in checkpoints], notes
