"""Checkpoints of AMD's Primus, in Megatron's three formats. They are read without torch, and run no code."""

from primus_hybrid.primus_format.folder import find_iteration, holds_checkpoints, holds_weights_only
from primus_hybrid.primus_format.saved import SavedRun, read_saved_run

__all__ = ["SavedRun", "find_iteration", "holds_checkpoints", "holds_weights_only", "read_saved_run"]
