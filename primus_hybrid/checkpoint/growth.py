"""A checkpoint as it reads for a model whose vocabulary has grown."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from primus_hybrid.checkpoint.reader import Checkpoint
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.run.checkpoints import WEIGHT
from primus_hybrid.shapes import ModelShape

TABLES = ("embedding", "output")
SECOND_MOMENT = "exp_avg_sq"
NOISE = 0.1
"""As a share of the trained rows' standard deviation. It tells the new tokens apart from the first step."""
ROWS_AT_ONCE = 4096


class GrownCheckpoint(Checkpoint):
    """A fresh row starts at the mean of the trained ones, so its token takes next to no probability from theirs.

    AdamW's first moment starts at zero there, and its second at the trained rows' mean. With zero for that too, the
    first updates would be several times too large, because the bias correction of so late a step is one.
    """

    def __init__(
        self, source: Checkpoint, model: ModelConfig, trained_rows: int, fresh: Sequence[int], seed: int
    ) -> None:
        """The tensors get the shapes of `model`. `config` and `manifest` stay those of the run that is loaded."""
        self.run, self.step, self.folder = source.run, source.step, source.folder
        self.config, self.manifest = source.config, source.manifest
        self.specs = ModelShape.from_model(model).tensors()
        self._source, self._trained_rows, self._fresh, self._seed = source, trained_rows, fresh, seed
        self._statistics: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}

    def holds(self, name: str) -> bool:
        return self._source.holds(name)

    def has_state(self, name: str) -> bool:
        return self._source.has_state(name)

    def read(self, name: str, kind: str = WEIGHT, region: Region | None = None) -> Tensor:
        if name not in TABLES:
            return self._source.read(name, kind, region)
        region = region or Region.whole(self.specs[name].shape)
        result = torch.empty(region.shape, device="cpu")
        stored = region.overlap(Region.whole(self._source.specs[name].shape))
        if stored.size:
            result[stored.inside(region)] = self._source.read(name, kind, stored)
        rows, columns = region.slices
        for row in self._fresh:
            if rows.start <= row < rows.stop:
                result[row - rows.start] = self._fresh_row(name, kind, row)[columns]
        return result

    def _fresh_row(self, name: str, kind: str, row: int) -> Tensor:
        if kind not in (WEIGHT, SECOND_MOMENT):
            return torch.zeros(self.specs[name].shape[1], device="cpu")
        mean, deviation = self._mean_and_deviation(name, kind)
        if kind == SECOND_MOMENT:
            return mean
        # Seeded by the row, so that every layout starts alike.
        noise = np.random.default_rng([self._seed, TABLES.index(name), row]).standard_normal(len(mean), np.float32)
        return mean + NOISE * deviation * torch.from_numpy(noise)

    def _mean_and_deviation(self, name: str, kind: str) -> tuple[Tensor, Tensor]:
        if (name, kind) not in self._statistics:
            table, count = Region.whole(self._source.specs[name].shape), self._trained_rows
            sums = torch.zeros(2, table.shape[1], dtype=torch.float64, device="cpu")
            for first in range(0, count, ROWS_AT_ONCE):
                rows = self._source.read(name, kind, table.rows(first, min(first + ROWS_AT_ONCE, count))).double()
                sums += torch.stack([rows.sum(0), rows.square().sum(0)])
            mean, mean_square = sums / count
            self._statistics[name, kind] = mean.float(), (mean_square - mean.square()).clamp(min=0).sqrt().float()
        return self._statistics[name, kind]
