"""Reading any region of any tensor from a checkpoint, whatever layout saved it."""

import json
import sys
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from primus_hybrid.checkpoint.folder import WEIGHT, DamagedCheckpoint, Manifest, saved_steps, step_folder
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config import read_run_config, split_run_reference
from primus_hybrid.errors import UserError
from primus_hybrid.shapes import ModelShape, TensorSpec
from primus_hybrid.simulation import is_simulated


class Checkpoint:
    def __init__(self, run_dir: Path, step: int) -> None:
        self.run_dir, self.step = run_dir, step
        self.folder = step_folder(run_dir, step)
        self.manifest = Manifest.read(self.folder)
        if self.manifest.simulated and not is_simulated():
            raise UserError(f"{run_dir} holds a simulated run, whose weights are no model. Give another run folder.")
        self.config = read_run_config(run_dir)

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return ModelShape.from_model(self.config.model).tensors()

    @cached_property
    def _index(self) -> dict[str, list[tuple[Path, Region, int]]]:
        """For each tensor: the file, the region and the start in that region of each saved run of values."""
        index = defaultdict(list)
        for name in self.manifest.files:
            with safe_open(self.folder / name, "pt") as file:
                for tensor, (offset, shape, start) in json.loads(file.metadata()["runs"]).items():
                    index[tensor].append((self.folder / name, Region(tuple(offset), tuple(shape)), start))
        return index

    def read(self, name: str, kind: str = WEIGHT, region: Region | None = None) -> Tensor:
        """The fp32 values of a tensor or of one of its moments, whole or in `region`."""
        region = region or Region.whole(self.specs[name].shape)
        boxes: dict[Region, list[tuple[Path, int]]] = defaultdict(list)
        for path, saved, start in self._index[name]:
            if saved.overlap(region).size:
                boxes[saved].append((path, start))
        if sum(saved.overlap(region).size for saved in boxes) != region.size:
            raise DamagedCheckpoint(f"Checkpoint {self.folder} does not hold {name} as its config.yaml describes it.")
        if list(boxes) == [region]:
            return self._read_box(name, kind, region, boxes[region])
        result = torch.empty(region.shape, device="cpu")
        for saved, runs in boxes.items():
            both = saved.overlap(region)
            result[both.inside(region)] = self._read_box(name, kind, saved, runs)[both.inside(saved)]
        return result

    def _read_box(self, name: str, kind: str, box: Region, runs: list[tuple[Path, int]]) -> Tensor:
        parts = []
        for path, _ in sorted(runs, key=lambda run: run[1]):
            # Closing the file each time keeps the pages that were read out of this process's memory.
            with safe_open(path, "pt") as file:
                parts.append(file.get_tensor(f"{kind}/{name}"))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(box.shape)


def locate(reference: str | Path) -> tuple[Path, list[int]]:
    """The run folder that `RUN` or `RUN@STEP` names, and the steps that it may mean, newest first."""
    run_dir, step = split_run_reference(str(reference))
    steps = saved_steps(run_dir)
    if not steps:
        raise UserError(f"{run_dir} holds no checkpoint. Give the folder of a run that has saved one.")
    if step is not None and step not in steps:
        raise UserError(f"{run_dir} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
    return run_dir, steps[::-1] if step is None else [step]


def open_checkpoint(reference: str | Path) -> Checkpoint:
    """The checkpoint `RUN@STEP`, or the newest whole one of `RUN`, with its files verified."""
    run_dir, steps = locate(reference)
    while True:
        try:
            checkpoint = Checkpoint(run_dir, steps.pop(0))
            checkpoint.manifest.verify(checkpoint.folder)
            return checkpoint
        except DamagedCheckpoint as damage:
            if not steps:
                raise
            print(f"{damage} Using step {steps[0]} instead.", file=sys.stderr)
