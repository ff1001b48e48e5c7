"""A checkpoint of Primus's, read in place under our names."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from primus_hybrid.checkpoint.reader import Checkpoint
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config.layers import Layers
from primus_hybrid.config.primus_run import earlier_run, open_saved_run
from primus_hybrid.primus_format.names import sections
from primus_hybrid.primus_format.state import of_the_optimizer, wrong_master
from primus_hybrid.primus_format.tensors import FlatValues
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import WEIGHT

VERIFYING_THREADS = 4


class PrimusCheckpoint(Checkpoint):
    """Its weights are the optimizer's fp32 masters, unless that is left out."""

    def __init__(
        self, run: RunFolder, step: int | None, layers: Layers | None = None, with_optimizer: bool = True
    ) -> None:
        """`layers` stand in for the arguments of a checkpoint that has none."""
        saved = open_saved_run(run, step)
        self.config, self.manifest = earlier_run(saved, layers, with_optimizer)
        self.run, self.step, self.folder = run, saved.iteration, saved.folder
        self.has_arguments = bool(saved.args)
        self._sections, unused = sections(saved.weights, {name: spec.shape for name, spec in self.specs.items()})
        self.left_out = [*unused, *saved.left_out]
        self._weights = {name: tensor.values for name, tensor in saved.weights.items()}
        self._has_state = self.manifest.optimizer_steps is not None
        self._state = saved.state() if self._has_state else {name: {WEIGHT: it} for name, it in self._weights.items()}

    def _check_master(self, name: str) -> None:
        with of_the_optimizer():
            if not self._state[name][WEIGHT].rounds_to(self._weights[name]):
                raise wrong_master(name)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the files' checksums, and of the proof that each master is its weight's."""
        runs = [*self._weights.values(), *(values for state in self._state.values() for values in state.values())]
        chunks = {id(chunk): chunk for values in runs for chunk in values.tensor.chunks if all(chunk.shape)}
        storages = dict.fromkeys(chunk.open().storage for chunk in chunks.values())
        checks: list[Callable[[], None]] = [storage.verify for storage in sorted(storages)]
        if self._has_state:
            checks += [partial(self._check_master, name) for name in self._weights]
        with ThreadPoolExecutor(VERIFYING_THREADS) as threads:
            list(threads.map(lambda check: check(), checks[rank::ranks]))

    def holds(self, name: str) -> bool:
        return name in self._sections

    def has_state(self, name: str) -> bool:
        return self._has_state

    def _values_of(self, name: str, kind: str) -> FlatValues:
        section = self._sections[name]
        return self._state[section.source][kind].part(section.start, section.size)

    def read(self, name: str, kind: str = WEIGHT, region: Region | None = None) -> Tensor:
        whole = Region.whole(self.specs[name].shape)
        region = region or whole
        rows = whole.rows(region.offset[0], region.offset[0] + region.shape[0])
        values = self._values_of(name, kind).part(rows.offset[0] * whole.row_size, rows.size).read()
        return torch.from_numpy(values).view(rows.shape)[region.inside(rows)].contiguous()
