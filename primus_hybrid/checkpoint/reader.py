"""Reading any region of any tensor from a checkpoint, whatever layout saved it, and no more than that."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config import read_run_config
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import WEIGHT, DamagedCheckpoint, Manifest
from primus_hybrid.shapes import ModelShape, TensorSpec
from primus_hybrid.simulation import is_simulated


class Stored(NamedTuple):
    """A file holds the values from `start` to `stop` of the flattened `box` of a tensor."""

    tensor: str
    file: str
    box: Region
    start: int
    stop: int
    has_state: bool


def without_markup(name: str) -> str:
    """For a model card, which is Markdown."""
    return re.sub(r"[^\w.@+-]", "_", name)


def quoted_name(path: str | Path) -> str:
    """A model card is public, so it names no folders above this one."""
    return f"`{without_markup(Path(path).name)}`"


class Checkpoint:
    def __init__(self, run: RunFolder, step: int) -> None:
        self.run, self.step, self.folder = run, step, run.step_folder(step)
        run.fetch(step)
        self.manifest = Manifest.read(self.folder)
        if self.manifest.simulated and not is_simulated():
            raise UserError(f"{run} holds a simulated run, whose weights are no model. Give another run folder.")
        self.config = read_run_config(run, step)

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the files."""
        self.manifest.verify(self.folder, rank, ranks)

    @property
    def origins(self) -> list[str]:
        """Sentences on where the weights came from, before this run's own steps."""
        recorded = self.manifest.origins
        if recorded is not None:
            return recorded
        if loaded := self.config.checkpoint.load:
            return [f"Its weights began as those of the run {quoted_name(loaded)}, whose origin is not recorded."]
        return [] if self.step else ["Its weights were imported from a model whose name is not recorded."]

    @property
    def history(self) -> list[str]:
        """The same up to this step."""
        unit = "synthetic tokens" if self.config.data.mock_data else "tokens"
        first = self.manifest.primus_steps
        tokens = f"{self.config.tokens_after(self.step) - self.config.tokens_after(first):,} {unit}"
        own = "It was then trained on" if self.origins else "It was pretrained from random weights on"
        training = self.config.training
        taught = ""
        if training.teacher:
            objective = without_markup(training.objective)
            taught = f", with the objective {objective} and the teacher {quoted_name(training.teacher)}"
        return [*self.origins, f"{own} {tokens} with primus-hybrid{taught}."] if self.step > first else self.origins

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return ModelShape.from_model(self.config.model).tensors()

    def contents(self, rank: int = 0, ranks: int = 1) -> list[Stored]:
        """What this rank's share of the files holds."""
        found = []
        for name in sorted(self.manifest.files)[rank::ranks]:
            with safe_open(self.folder / name, "pt") as file:
                with_state = {key.partition("/")[2] for key in file.offset_keys() if not key.startswith(f"{WEIGHT}/")}
                for tensor, (offset, shape, start) in json.loads(file.metadata()["runs"]).items():
                    stop = start + file.get_slice(f"{WEIGHT}/{tensor}").get_shape()[0]
                    box = Region(tuple(offset), tuple(shape))
                    found.append(Stored(tensor, name, box, start, stop, tensor in with_state))
        return found

    def use_contents(self, contents: Iterable[Stored]) -> None:
        """For ranks that have each listed a share of the files, so that none has to open them all."""
        self._index = _by_tensor(contents)

    @cached_property
    def _index(self) -> dict[str, dict[Region, list[Stored]]]:
        return _by_tensor(self.contents())

    def holds(self, name: str) -> bool:
        return name in self._index

    def has_state(self, name: str) -> bool:
        """Whether the optimizer's state of this tensor is there. A frozen tensor has none."""
        return any(runs[0].has_state for runs in self._index.get(name, {}).values())

    def state_began(self, name: str) -> int:
        """The updates that this tensor's state has missed: all of them, if it has none."""
        return self.manifest.late_starts.get(name, 0) if self.has_state(name) else self.manifest.optimizer_steps or 0

    def read(self, name: str, kind: str = WEIGHT, region: Region | None = None) -> Tensor:
        """The fp32 values of a tensor or of a part of its optimizer's state, whole or in `region`."""
        region = region or Region.whole(self.specs[name].shape)
        boxes = {box: runs for box, runs in self._index.get(name, {}).items() if box.overlap(region).size}
        if sum(box.overlap(region).size for box in boxes) != region.size:
            raise DamagedCheckpoint(f"Checkpoint {self.folder} does not hold {name} as its config.yaml describes it.")
        result = torch.empty(region.shape, device="cpu")
        for box, runs in boxes.items():
            both = box.overlap(region)
            first = both.offset[0] - box.offset[0]
            rows = box.rows(first, first + both.shape[0])
            values = self._values(kind, runs, first * box.row_size, rows.size).view(rows.shape)
            result[both.inside(region)] = values[both.inside(rows)]
        return result

    def read_run(self, name: str, kind: str, region: Region, first: int, count: int) -> Tensor:
        """`count` values from `first` in the flattened region."""
        top, skip = divmod(first, region.row_size)
        rows = region.rows(top, -(-(first + count) // region.row_size))
        return self.read(name, kind, rows).flatten()[skip : skip + count]

    def _values(self, kind: str, runs: list[Stored], first: int, count: int) -> Tensor:
        parts = []
        for run in runs:
            start, stop = max(first, run.start), min(first + count, run.stop)
            if start < stop:
                # Closing the file each time keeps the pages that were read out of this process's memory.
                with safe_open(self.folder / run.file, "pt") as file:
                    parts.append(file.get_slice(f"{kind}/{run.tensor}")[start - run.start : stop - run.start])
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _by_tensor(contents: Iterable[Stored]) -> dict[str, dict[Region, list[Stored]]]:
    index: dict[str, dict[Region, list[Stored]]] = defaultdict(dict)
    for stored in sorted(contents, key=lambda stored: stored.start):
        index[stored.tensor].setdefault(stored.box, []).append(stored)
    return index
