"""An estimate of a step's time, good for ranking layouts and sizing a schedule. It is a model, not a measurement."""

from functools import cache

from primus_hybrid.config import Config
from primus_hybrid.planning.layout import data_parallel_size, staged_pattern
from primus_hybrid.shapes import LayerShape, ModelShape, MoEShape

GPUS_PER_NODE = 8
HALF_RATE_TOKENS = 1024
"""A GPU is assumed to reach half its rate on matrix products with this many rows."""


@cache
def _layer_costs(layer: LayerShape, seq_length: int) -> tuple[float, int, int]:
    """FLOPs a token, dense parameters and expert parameters."""
    experts = sum(spec.size for spec in layer.tensors().values() if spec.experts)
    return layer.flops(seq_length), layer.parameters() - experts, experts


def assumption(config: Config) -> str:
    hardware = config.hardware
    return (
        f"{hardware.assumed_mfu:.0%} of {hardware.peak_tflops:g} TFLOP/s a device while it computes, plus recompute, "
        f"pipeline bubbles, and communication at {hardware.link_gb_per_s:g} GB/s inside a node of {GPUS_PER_NODE} "
        f"and {hardware.network_gb_per_s:g} GB/s between nodes"
    )


def step_seconds(config: Config, ranks: int, micro_batch_size: int, gpu: bool) -> float:
    parallel, training, hardware = config.parallel, config.training, config.hardware
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    pp, ep = parallel.pipeline_model_parallel_size, parallel.expert_model_parallel_size
    shape, length = ModelShape.from_model(config.model), training.seq_length
    tokens = micro_batch_size * length / cp
    passes = 3 if training.recompute_granularity else 2

    def transfer(size: float, group: int, span: int) -> float:
        """Seconds to exchange `size` bytes in a group whose members lie within `span` consecutive ranks."""
        speed = hardware.link_gb_per_s if span <= GPUS_PER_NODE else hardware.network_gb_per_s
        return size * (group - 1) / group / (speed * 1e9)

    rate = hardware.peak_tflops * 1e12 * hardware.assumed_mfu * (tokens / (tokens + HALF_RATE_TOKENS) if gpu else 1)
    stream = tokens * shape.hidden * (4 if training.precision == "fp32" else 2)

    @cache
    def layer_seconds(layer: LayerShape) -> float:
        compute = _layer_costs(layer, length)[0] * tokens / tp / rate * (passes + 1) / 3
        exchanges = 2 * transfer(stream, tp, tp)
        if isinstance(layer, MoEShape):
            exchanges += 2 * transfer(stream / tp * layer.top_k, ep, ep)
        elif layer.heads():
            exchanges += 4 * transfer(stream / tp, cp, tp * cp)
        return compute + passes * exchanges

    layers = iter(shape.layers)
    stages = [sum(layer_seconds(next(layers)) for _ in stage) for stage in staged_pattern(config).stages]
    stages[-1] += shape.head_flops(length) * tokens / tp / rate
    micro_batches = training.global_batch_size / data_parallel_size(config, ranks) / micro_batch_size
    slowest = max(sum(stages[device::pp]) for device in range(pp))
    # Gradients go out in fp32 and weights come back in bf16.
    dense = sum(_layer_costs(layer, length)[1] for layer in shape.all_layers) + shape.vocab_size * shape.hidden
    experts = sum(_layer_costs(layer, length)[2] for layer in shape.all_layers)
    per_stage = ranks // pp
    reduction = transfer(6 * dense / tp / pp, per_stage // tp, per_stage)
    reduction += transfer(6 * experts / ep / pp, per_stage // ep, per_stage)
    return slowest * (micro_batches + (pp - 1) * pp / len(stages)) + reduction
