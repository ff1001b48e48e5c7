"""One launch of a run, as every rank is given it. Nothing here imports torch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from primus_hybrid.config import Config
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.model.objectives import Objective
from primus_hybrid.training.callbacks import Callback


@dataclass(frozen=True)
class Job:
    config: Config
    """As `prepare_run` gave it."""
    topology: Topology
    force: bool
    callbacks: Sequence[Callback]
    objective: Objective | None
    """A program's own."""
    launched_at: float = field(default_factory=time.time)
