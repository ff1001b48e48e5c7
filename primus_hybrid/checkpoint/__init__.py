"""Checkpoints: fp32 tensors by name, readable in any layout and without running any code from them."""

from primus_hybrid.checkpoint.opening import open_checkpoint
from primus_hybrid.checkpoint.reader import Checkpoint
from primus_hybrid.checkpoint.writer import TensorShard, write_imported_run
from primus_hybrid.run.checkpoints import WEIGHT, Manifest

__all__ = ["WEIGHT", "Checkpoint", "Manifest", "TensorShard", "open_checkpoint", "write_imported_run"]
