"""From a user's `RUN` or `RUN@STEP` to a verified checkpoint, ours or Primus's."""

from pathlib import Path

from primus_hybrid.checkpoint.primus import PrimusCheckpoint
from primus_hybrid.checkpoint.reader import Checkpoint
from primus_hybrid.config.layers import Layers
from primus_hybrid.config.primus_run import is_primus_folder, note_left_out
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import DamagedCheckpoint


def open_primus_checkpoint(
    reference: str | Path, layers: Layers | None = None, with_optimizer: bool = True
) -> PrimusCheckpoint:
    checkpoint = PrimusCheckpoint(*RunFolder.named(reference), layers, with_optimizer)
    checkpoint.verify()
    note_left_out(checkpoint.left_out)
    return checkpoint


def open_checkpoint(reference: str | Path) -> Checkpoint:
    """The checkpoint `RUN@STEP`, or the newest one of `RUN`, with its files verified."""
    if is_primus_folder(RunFolder.named(reference)[0]):
        return open_primus_checkpoint(reference)
    run, step = RunFolder.locate_step(reference)
    try:
        checkpoint = Checkpoint(run, step)
        checkpoint.verify()
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(f"{damage} {run.recovery_advice(step)}") from None
    return checkpoint
