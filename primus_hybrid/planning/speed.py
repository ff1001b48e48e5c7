"""An estimate of a step's time, good for ranking layouts and sizing a schedule. It is a model, not a measurement."""

import itertools
from functools import cache

from primus_hybrid.config import Config
from primus_hybrid.config.schema import ALIGN
from primus_hybrid.planning.frozen import frozen_tensors, trained_parameters
from primus_hybrid.planning.layout import (
    GPUS_PER_NODE,
    data_parallel_size,
    passes_state,
    recomputed_layers,
    staged_pattern,
)
from primus_hybrid.planning.machine import plans_for_engine
from primus_hybrid.planning.passes import Passes, head_flops, layer_passes
from primus_hybrid.planning.teacher import teacher_config
from primus_hybrid.shapes import LayerShape, ModelShape, MoEShape
from primus_hybrid.shapes.attention import SoftmaxShape
from primus_hybrid.shapes.optimizer import MUON, newton_schulz_flops

HALF_RATE_TOKENS = 1024
"""A GPU is assumed to reach half its rate on matrix products with this many rows."""


def _fp8_assumption(config: Config) -> str:
    if config.training.precision != "fp8":
        return ""
    if rate := config.hardware.peak_fp8_tflops:
        return f". FP8 shortens only the layers' matrix products, by what {rate:g} TFLOP/s saves at the peak rate"
    return ". FP8 is given bf16's time, because this hardware states no peak_fp8_tflops"


def assumption(config: Config) -> str:
    hardware, muon = config.hardware, "Muon's iteration, " * (config.optimizer.optimizer == MUON.name)
    return (
        f"{hardware.assumed_mfu:.0%} of {hardware.peak_tflops:g} TFLOP/s per device while it computes, plus recompute, "
        f"{muon}pipeline bubbles, and communication at {hardware.link_gb_per_s:g} GB/s inside a node of "
        f"{GPUS_PER_NODE} and {hardware.network_gb_per_s:g} GB/s between nodes{_fp8_assumption(config)}"
    )


class SpeedModel:
    def __init__(self, config: Config, ranks: int, gpu: bool, with_head: bool = True) -> None:
        parallel, training, self.hardware = config.parallel, config.training, config.hardware
        tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
        pp, ep = parallel.pipeline_model_parallel_size, parallel.expert_model_parallel_size
        shape, length = ModelShape.from_model(config.model), training.seq_length
        self.gpu, self.tokens_per_row = gpu, length / cp
        self.rows = training.global_batch_size / data_parallel_size(config, ranks)
        rate = tp * self.hardware.peak_tflops * 1e12 * self.hardware.assumed_mfu
        fp8_peak = self.hardware.peak_fp8_tflops if training.precision == "fp8" else None
        saved_a_flop = (1 / self.hardware.peak_tflops - 1 / fp8_peak) / (tp * 1e12) if fp8_peak else 0
        by_state = passes_state(config)
        stream = shape.hidden * (4 if training.precision == "fp32" else 2)

        @cache
        def seconds_per_token(layer: LayerShape, recomputed: bool, asked: Passes) -> tuple[float, float]:
            again, flops = recomputed and asked.backward and training.objective != ALIGN, layer.flops(length)
            passes, exchanges = asked.forward + asked.backward + again, 2 * self._transfer(stream, tp, tp)
            if isinstance(layer, MoEShape):
                exchanges += 2 * self._transfer(stream / shape.hidden * layer.expert.hidden / tp * layer.top_k, ep, ep)
            elif by_state and layer.state_size():
                # The states are counted once a row, and the scan as twice its own work.
                exchanges += self._transfer(4 * layer.state_size() / tp * cp / self.tokens_per_row, cp, tp * cp)
                flops += 6 * layer.mixing_flops(length)
            elif layer.heads():
                # Queries and outputs travel once, and keys and values to each rank that has their heads.
                turns = cp // layer.head_sets(tp, cp) if isinstance(layer, SoftmaxShape) else 1
                exchanges += (2 + 2 * turns) * self._transfer(stream / tp, cp, tp * cp)
            in_fp8 = layer.matrix_weights()
            if isinstance(layer, MoEShape) and not plans_for_engine(config):
                in_fp8 = layer.shared.matrix_weights() if layer.shared else 0
            computing = flops / rate - 6 * in_fp8 * saved_a_flop
            return computing * (asked.share_of_flops(layer, length) + again / 3), passes * exchanges

        stages = staged_pattern(config).stages
        layers = zip(shape.layers, recomputed_layers(config), layer_passes(config), strict=False)
        self.bubble = (pp - 1) * pp / len(stages)
        self.devices: list[list[float]] = [[0.0, 0.0] for _ in range(pp)]
        """Seconds a token that each pipeline device computes, and that it communicates."""
        if training.teacher:
            self.devices = SpeedModel(teacher_config(config), ranks, gpu, with_head=False).devices
        self.devices[-1][0] += with_head * head_flops(config) / rate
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
            self.update = flops / ranks / (rate / tp) + self._transfer(exchanged, per_stage, per_stage)

    def _transfer(self, size: float, group: int, span: int) -> float:
        """Seconds to exchange `size` bytes in a group whose members lie within `span` consecutive ranks."""
        speed = self.hardware.link_gb_per_s if span <= GPUS_PER_NODE else self.hardware.network_gb_per_s
        return size * (group - 1) / group / (speed * 1e9)

    def step_seconds(self, micro_batch_size: int) -> float:
        tokens = micro_batch_size * self.tokens_per_row
        computed = tokens + HALF_RATE_TOKENS * self.gpu
        slowest = max(compute * computed + exchange * tokens for compute, exchange in self.devices)
        return slowest * (self.rows / micro_batch_size + self.bubble) + self.reduction + self.update
