"""An estimate of a step's time from its FLOPs, its bytes and its exchanges. It is a model, not a measurement."""

import itertools
from functools import cache

from primus_hybrid.config import Config
from primus_hybrid.planning.frozen import frozen_tensors, trained_parameters
from primus_hybrid.planning.layout import (
    GPUS_PER_NODE,
    data_parallel_size,
    mean_batch,
    recomputed_layers,
    staged_pattern,
)
from primus_hybrid.planning.passes import Passes, head_flops, layer_passes, row_workload
from primus_hybrid.planning.rates import Rates
from primus_hybrid.planning.teacher import teacher_config
from primus_hybrid.planning.traffic import fp8_weights, head_traffic, sublayer_traffic
from primus_hybrid.shapes import LayerShape, ModelShape, MoEShape, Workload
from primus_hybrid.shapes.attention import SoftmaxShape
from primus_hybrid.shapes.optimizer import MUON, newton_schulz_flops

HALF_RATE_TOKENS = 1024
"""A GPU is assumed to reach half its rate on matrix products with this many rows."""


def _mixing_seconds(layer: LayerShape, work: Workload, rates: Rates, flops: float) -> float:
    """Of attention's arithmetic, or a scan's."""
    if isinstance(layer, SoftmaxShape):
        return flops / rates.attention
    if rates.counts_bytes and layer.traffic(work).scans:
        return 0  # The scan waits for memory, so its bytes give its time.
    if work.passes_state and layer.state_size():
        return 2 * flops / rates.products  # Passing the state on is taken to double its work.
    return flops / rates.products


def _computing_seconds(config: Config, layer: LayerShape, work: Workload, asked: Passes, again: bool) -> float:
    """For one token in one sublayer. A forward pass is a third of the whole work, and `again` repeats it."""
    rates, length = Rates.of(config), config.training.seq_length
    mixing_flops, fp8_flops = 6 * layer.mixing_flops(length), 6 * fp8_weights(config, layer)
    plain_flops = layer.flops(length) - mixing_flops - fp8_flops
    arithmetic = plain_flops / rates.products + fp8_flops / rates.fp8_products
    arithmetic += _mixing_seconds(layer, work, rates, mixing_flops)
    memory = rates.seconds_to_move(sublayer_traffic(config, layer, work)) / work.tokens
    recomputed = 1 / 3 if again else 0
    share_of_flops = asked.share_of_flops(layer, length) + recomputed
    share_of_bytes = (1 / 3 if asked.forward else 0) + (2 / 3 if asked.backward else 0) + recomputed
    return arithmetic / config.parallel.tensor_model_parallel_size * share_of_flops + memory * share_of_bytes


class SpeedModel:
    def __init__(self, config: Config, ranks: int, gpu: bool, with_head: bool = True) -> None:
        parallel, training, self.hardware = config.parallel, config.training, config.hardware
        tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
        pp, ep = parallel.pipeline_model_parallel_size, parallel.expert_model_parallel_size
        shape, length = ModelShape.from_model(config.model), training.seq_length
        self.gpu, self.tokens_per_row = gpu, length / cp
        self.rows = mean_batch(config) / data_parallel_size(config, ranks)
        rates, work = Rates.of(config), row_workload(config, gpu)
        stream = shape.hidden * (4 if training.precision == "fp32" else 2)

        @cache
        def seconds_per_token(layer: LayerShape, recomputed: bool, asked: Passes) -> tuple[float, float]:
            again = recomputed and asked.backward and not training.needs.layerwise
            passes = [asked.forward, asked.backward, again].count(True)
            exchanges = 2 * self._transfer(stream, tp, tp)
            if isinstance(layer, MoEShape):
                exchanges += 2 * self._transfer(stream / shape.hidden * layer.expert.hidden / tp * layer.top_k, ep, ep)
            elif work.passes_state and layer.state_size():
                # The states are counted once a row.
                exchanges += self._transfer(4 * layer.state_size() / tp * cp / self.tokens_per_row, cp, tp * cp)
            elif layer.heads():
                # Queries and outputs travel once, and keys and values to each rank that has their heads.
                turns = cp // layer.head_sets(tp, cp) if isinstance(layer, SoftmaxShape) else 1
                exchanges += (2 + 2 * turns) * self._transfer(stream / tp, cp, tp * cp)
            return _computing_seconds(config, layer, work, asked, again), passes * exchanges

        stages = staged_pattern(config).stages
        layers = zip(shape.layers, recomputed_layers(config), layer_passes(config), strict=False)
        self.bubble = (pp - 1) * pp / len(stages)
        self.devices: list[list[float]] = [[0.0, 0.0] for _ in range(pp)]
        """Seconds a token that each pipeline device computes, and that it communicates."""
        if training.teacher:
            self.devices = SpeedModel(teacher_config(config), ranks, gpu, with_head=False).devices
        if with_head:
            self.devices[-1][0] += head_flops(config) / tp / rates.products
            self.devices[-1][0] += rates.seconds_to_move(head_traffic(config, work)) / work.tokens
        for index, stage in enumerate(stages):
            for layer in itertools.islice(layers, len(stage)):
                for kind, seconds in enumerate(seconds_per_token(*layer)):
                    self.devices[index % pp][kind] += seconds
        # Gradients go out in fp32 and weights come back in bf16.
        experts = sum(layer.expert_parameters for layer in shape.all_layers if isinstance(layer, MoEShape))
        per_stage = ranks // pp
        self.reduction = self._transfer(6 * (shape.parameters() - experts) / tp / pp, per_stage // tp, per_stage)
        self.reduction += self._transfer(6 * experts / ep / pp, per_stage // ep, per_stage)
        self.reduction *= trained_parameters(config) / shape.parameters()
        self.update = 0.0
        if config.optimizer.optimizer == MUON.name:
            frozen = frozen_tensors(config)
            matrices = [it for name, it in shape.specs().items() if it.is_linear_map and name.format(0) not in frozen]
            flops = config.optimizer.muon_num_ns_steps * sum(map(newton_schulz_flops, matrices))
            exchanged = 2 * stream / shape.hidden * sum(spec.size for spec in matrices) / ranks
            self.update = flops / ranks / rates.products + self._transfer(exchanged, per_stage, per_stage)

    def _transfer(self, size: float, group: int, span: int) -> float:
        """Seconds to exchange `size` bytes in a group whose members lie within `span` consecutive ranks."""
        speed = self.hardware.link_gb_per_s if span <= GPUS_PER_NODE else self.hardware.network_gb_per_s
        return size * (group - 1) / group / (speed * 1e9)

    def step_seconds(self, micro_batch_size: int) -> float:
        tokens = micro_batch_size * self.tokens_per_row
        computed = tokens + HALF_RATE_TOKENS if self.gpu else tokens
        slowest = max(compute * computed + exchange * tokens for compute, exchange in self.devices)
        return slowest * (self.rows / micro_batch_size + self.bubble) + self.reduction + self.update
