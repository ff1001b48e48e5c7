"""Muon: each matrix moves along its momentum with all singular values made nearly equal."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from primus_hybrid.config.schema import OptimizerConfig
from primus_hybrid.optim.exchange import Exchange, Round
from primus_hybrid.optim.shard import FlatRange, OptimizerShard
from primus_hybrid.shapes import TensorSpec

QUINTIC = (3.4445, -4.7750, 2.0315)
"""Muon's usual coefficients. They trade convergence for speed: singular values end between about 0.7 and 1.2."""
SMALLEST_NORM = 1e-7
ROW_BETA = 0.95
"""The decay of NorMuon's running mean square of each row."""
ROW_EPSILON = 1e-8


def orthogonalised(x: Tensor, steps: int) -> Tensor:
    """Newton-Schulz on each of [matrices, rows, columns], with no more rows than columns. `x` is used up."""
    linear, cubic, quintic = QUINTIC
    # Row by row, because a CPU adds up a long fp32 vector too inexactly for layouts to agree.
    norms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32).norm(dim=1)
    x /= norms.clamp(min=SMALLEST_NORM)[:, None, None]
    for _ in range(steps):
        gram = x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, gram, x, beta=linear)
    return x


def normalise_rows(updates: Tensor, moments: Tensor) -> None:
    """NorMuon, in place on [matrices, rows, columns] and its rows' second moments. Each matrix keeps its norm."""
    squares = torch.linalg.vector_norm(updates, dim=2, keepdim=True, dtype=torch.float32).square()
    moments.lerp_(squares / updates.shape[2], 1 - ROW_BETA)
    factors = 1 / (moments.sqrt() + ROW_EPSILON)
    before, after = squares.sum(1, keepdim=True), (squares * factors.square()).sum(1, keepdim=True)
    updates *= factors * (before / after.clamp(min=SMALLEST_NORM**2)).sqrt()


def logical_matrices(matrix: Tensor, spec: TensorSpec) -> tuple[Tensor, ...]:
    """Views [repeats, rows, ...] of the matrices whose rows take turns in this tensor."""
    rows = spec.interleaved or (len(matrix),)
    return matrix.unflatten(0, (-1, sum(rows))).split(list(rows), 1)


class Muon:
    """The momentum stays in the flat shares of data parallelism, and a matrix is whole only for a moment."""

    def __init__(
        self,
        settings: OptimizerConfig,
        shards: dict[OptimizerShard, FlatRange],
        specs: dict[str, TensorSpec],
        group: dist.ProcessGroup,
        empty: Tensor,
        uneven_rates: dict[str, list[float]] | None = None,
    ) -> None:
        """`group` is the ranks of a pipeline stage. The iteration has the type and device of `empty`.

        `uneven_rates` has a further factor for each matrix of a tensor whose matrices differ in their learning rate.
        """
        self.settings, self.specs, self.empty = settings, specs, empty
        self.uneven_rates = uneven_rates or {}
        self.shards = {shard.name: shard for shard in shards}
        self.exchange = Exchange({shard.name: place for shard, place in shards.items()}, specs, group)
        owned = (name for round_ in self.exchange.rounds for _, name, _ in round_.received)
        self.row_moments = {
            name: empty.new_zeros(specs[name].shape[0], 1, dtype=torch.float32)
            for name in (owned if settings.muon_normalize_rows else ())
        }
        """NorMuon's state. It lies with the one rank that orthogonalises the matrix."""

    def step(self, lr: float) -> None:
        if own := list(self.shards.values()):
            momenta = [shard.values["momentum"] for shard in own]
            torch._foreach_lerp_(momenta, [shard.grad for shard in own], 1 - self.settings.muon_momentum)
            torch._foreach_mul_([it.weight for it in own], [1 - lr * it.factor * it.weight_decay for it in own])
        for round_ in self.exchange.rounds:
            self._apply(round_, lr)

    def _directions(self, round_: Round) -> Tensor:
        """Nesterov's look ahead."""
        sizes = [place.size for *_, place in round_.sent]
        values = self.empty.new_empty(sum(sizes))
        for (_, name, _), part in zip(round_.sent, values.split(sizes) if sizes else (), strict=True):
            shard = self.shards[name]
            part.copy_(shard.grad.lerp(shard.values["momentum"], self.settings.muon_momentum))
        return values

    def _apply(self, round_: Round, lr: float) -> None:
        matrices = self.exchange.gather(round_, self._directions(round_))
        by_shape, moments = defaultdict(list), defaultdict(list)
        for name, matrix in matrices.items():
            for index, view in enumerate(logical_matrices(matrix, self.specs[name])):
                by_shape[view.shape].append(view)
                if self.row_moments:
                    moments[view.shape].append(logical_matrices(self.row_moments[name], self.specs[name])[index])
        for shape, views in by_shape.items():
            self._orthogonalise(views, moments[shape])
        for name in matrices.keys() & self.uneven_rates.keys():
            torch._foreach_mul_(logical_matrices(matrices[name], self.specs[name]), self.uneven_rates[name])
        updates = self.exchange.scatter(round_, matrices, self.empty)
        for (_, name, _), update in zip(round_.taken_back, updates, strict=True):
            shard = self.shards[name]
            shard.weight.add_(update, alpha=-lr * shard.factor)

    def _orthogonalise(self, views: list[Tensor], moments: list[Tensor]) -> None:
        """In place. Scaled by the root of the longer side, an orthogonal matrix has a root mean square of 1."""
        repeats, rows, columns = views[0].shape
        is_tall, steps = repeats * rows > columns, self.settings.muon_num_ns_steps
        if is_tall:
            results = orthogonalised(torch.stack(views).flatten(1, 2).mT, steps).mT
        else:
            results = orthogonalised(torch.stack(views).flatten(1, 2), steps)
        if moments:
            stacked = torch.stack(moments)
            normalise_rows(results, stacked.flatten(1, 2))
            torch._foreach_copy_(moments, stacked.unbind())
        scale = self.settings.muon_extra_scale_factor * math.sqrt(max(repeats * rows, columns))
        torch._foreach_copy_(views, results.mul_(scale).unflatten(1, (repeats, rows)).unbind())
