"""What a ladder's folder records beside its runs, so that a report needs nothing else."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_hybrid.errors import UserError

RECORD_FILE, EXPERIMENT_FILE, EXPERIMENT_RUN = "ladder.json", "experiment.yaml", "experiment"
FORMAT = "primus-hybrid ladder 1"


@dataclass(frozen=True)
class Rung:
    """One width at one length, or the experiment itself."""

    name: str
    """Of its folder."""
    width: int
    parameters: int
    """Those of the layers."""
    tokens: int
    steps: int
    flops: float

    def __post_init__(self) -> None:
        sizes = self.width, self.parameters, self.tokens, self.steps, self.flops
        if Path(self.name).name != self.name or not all(0 < size < 1e100 for size in sizes):
            raise ValueError(self)


@dataclass(frozen=True)
class Cost:
    """The planner's estimate for the experiment."""

    gpus: int
    hardware: str
    gpu_hours: float
    spread: float
    assumption: str


@dataclass(frozen=True)
class LadderRecord:
    model: str
    experiment: Rung
    cost: Cost
    rungs: list[Rung]
    stable_runs: list[str]
    caveats: list[str]
    """What makes the rungs differ from the experiment, beyond their size."""
    settings: dict[str, Any]
    """All that must stay the same while the ladder trains."""
    experiment_digest: str
    """Of `EXPERIMENT_FILE` as we wrote it."""

    def text(self) -> str:
        return json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "LadderRecord | None":
        path = folder / RECORD_FILE
        if not path.exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format") != FORMAT:
                raise ValueError
            fields["experiment"] = Rung(**fields["experiment"])
            fields["cost"] = Cost(**fields["cost"])
            fields["rungs"] = [Rung(**rung) for rung in fields["rungs"]]
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                f"{path} is not a ladder's record as we write it. Move it, or use another folder."
            ) from None
