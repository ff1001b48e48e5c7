"""What each pipeline device holds whatever the batch: its layers, their weights and the optimizer's state."""

import math
from collections import Counter
from collections.abc import Iterator

from primus_hybrid.config import Config
from primus_hybrid.planning.frozen import frozen_tensors
from primus_hybrid.planning.layout import staged_pattern
from primus_hybrid.planning.machine import plans_for_transformer_engine
from primus_hybrid.planning.passes import Passes, layer_passes
from primus_hybrid.shapes import LayerShape, ModelShape, TensorSpec, padded_vocab_size
from primus_hybrid.shapes.optimizer import ADAMW, MUON, ROUND_VALUES, OptimizerShape


class Holdings:
    def __init__(self, config: Config, ranks: int) -> None:
        self.config, self.ranks, self.parallel = config, ranks, config.parallel
        self.tp, self.pp = self.parallel.tensor_model_parallel_size, self.parallel.pipeline_model_parallel_size
        self.shape, self.frozen = ModelShape.from_model(config.model), frozen_tensors(config)
        self.itemsize = 4 if config.training.precision == "fp32" else 2
        self.fp8 = config.training.precision == "fp8"
        self.transformer_engine = plans_for_transformer_engine(config)
        self.table_rows = padded_vocab_size(self.shape.vocab_size, self.tp) // self.tp
        layers, passes = iter(self.shape.layers), iter(layer_passes(config))
        self.stages = [[next(layers) for _ in stage] for stage in staged_pattern(config).stages]
        self.stages[-1] += [layer for block in self.shape.mtp_blocks for layer in block]
        self.passes = [[next(passes) for _ in stage] for stage in self.stages]
        self._state = [self._state_bytes(device) for device in range(self.pp)]
        self._muon_update = [self._muon_update_bytes(device) for device in range(self.pp)]

    def _local_size(self, spec: TensorSpec) -> float:
        if spec.experts:
            return spec.size / self.parallel.expert_model_parallel_size
        return spec.size if spec.split is None else spec.size / self.tp

    def _layers(self, device: int) -> Iterator[tuple[LayerShape, Passes]]:
        for stage, passes in zip(self.stages[device :: self.pp], self.passes[device :: self.pp], strict=True):
            yield from zip(stage, passes, strict=True)

    def _specs(self, device: int) -> list[TensorSpec]:
        """Of the layers' tensors that have a gradient."""
        layers = self._layers(device)
        return [
            spec
            for layer, passes in layers
            for name, spec in layer.specs.items()
            if name not in passes.without_gradient
        ]

    def _under_muon(self, device: int) -> list[TensorSpec]:
        if self.config.optimizer.optimizer != MUON.name:
            return []
        return [spec for spec in self._specs(device) if OptimizerShape.of(self.config, spec) is MUON]

    def _muon_update_bytes(self, device: int) -> float:
        """What Muon needs during the update, when the activations are gone."""
        by_shape = Counter[tuple[int, ...]]()
        for spec in self._under_muon(device):
            by_shape[spec.shape] += spec.size
        if not by_shape:
            return 0
        ranks = self.ranks // self.pp
        values = max(min(by_shape.total() / ranks, ROUND_VALUES), *map(math.prod, by_shape))
        # Matrices of one shape are iterated together: there are two iterates and a Gram matrix.
        iteration = max(
            max(min(size / ranks, values), math.prod(shape)) * (2 + min(shape) / max(shape))
            for shape, size in by_shape.items()
        )
        # Beside the whole matrices are what this rank sends, and what it is sent.
        return (values + max(values * min(ranks, 2), iteration)) * self.itemsize

    def _state_bytes(self, device: int) -> tuple[int, int, int]:
        """Weights, fp32 gradients, and the optimizer's state with the fp32 master weights."""
        shape, first, last = self.shape, device == 0, device == self.pp - 1
        specs, table = self._specs(device), self.table_rows * shape.hidden
        # The last stage keeps its own copy of the embedding when the head is tied to it or MTP looks tokens up.
        tables = {"embedding": first or (last and (shape.tied or bool(shape.mtp_blocks)))}
        tables["output"] = last and not shape.tied
        mtp_projections = len(shape.mtp_blocks) * 2 * shape.hidden**2 / self.tp if last else 0
        dense = sum(self._local_size(spec) for spec in specs if not spec.experts)
        dense += sum(table for name, held in tables.items() if held and name not in self.frozen) + mtp_projections
        positions = (shape.positions or 0) * shape.hidden if first else 0
        dense += 0 if "position_embedding" in self.frozen else positions
        experts = sum(self._local_size(spec) for spec in specs if spec.experts)
        in_layers = sum(self._local_size(spec) for layer, _ in self._layers(device) for spec in layer.specs.values())
        updated = dense + experts
        if self.parallel.use_distributed_optimizer:
            per_stage = self.ranks / self.pp
            updated = dense / (per_stage / self.tp) + experts / (per_stage / self.parallel.expert_model_parallel_size)
        # The fullest rank may be one whose share lies wholly in the tensors that AdamW keeps.
        by_adam = min(updated, dense + experts - sum(map(self._local_size, self._under_muon(device))))
        state = by_adam * ADAMW.bytes_per_parameter(self.itemsize)
        state += (updated - by_adam) * MUON.bytes_per_parameter(self.itemsize)
        weights = (in_layers + sum(tables.values()) * table + positions + mtp_projections) * self.itemsize
        if self.fp8 and self.transformer_engine:
            # It keeps each of the layers' matrices twice more, by rows and by columns.
            weights += 2 * in_layers
        return int(weights), int((dense + experts) * 4), int(state)
