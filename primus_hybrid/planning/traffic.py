"""The bytes that a step moves beside its matrix products and attention, as `bench --counts` counts them.

The numbers here and in each shape's `traffic` are passes over a tensor. After a kernel changes, read them off
`bench --counts --by-kernel --target gfx942` for a stack of that layer alone.
"""

from primus_hybrid.config import Config
from primus_hybrid.planning.machine import plans_for_transformer_engine
from primus_hybrid.shapes import LayerShape, ModelShape, MoEShape, Workload
from primus_hybrid.shapes.base import Traffic

NORM_PASSES = 8
"""Over the stream, by a sublayer's norm with its residual sum."""
HEAD_PASSES = 9
"""Over the stream, by the embedding and the final norm."""
CAST_PASSES = 2
"""Over each input and result of an FP8 product, to cast and to transpose it."""
DIVERGENCE_PASSES = 53
"""Over the logits, by the KL. It is unfused and in fp32, where the ordinary loss takes one pass."""


def fp8_weights(config: Config, layer: LayerShape) -> int:
    """How many of the weights that a token meets are multiplied in FP8."""
    if config.training.precision != "fp8":
        return 0
    if isinstance(layer, MoEShape) and not plans_for_transformer_engine(config):
        return layer.shared.matrix_weights() if layer.shared else 0
    return layer.matrix_weights()


def sublayer_traffic(config: Config, layer: LayerShape, work: Workload) -> Traffic:
    own, hidden = layer.traffic(work), config.model.hidden_size
    other = own.other + NORM_PASSES * work.stream_tokens * hidden * work.itemsize
    if weights := fp8_weights(config, layer):
        other += CAST_PASSES * work.bytes(2 * hidden * work.tp + weights / hidden)
    return Traffic(other, own.scans)


def head_traffic(config: Config, work: Workload) -> Traffic:
    """Of the embedding, each head's loss, and the MTP blocks."""
    if config.training.needs.layerwise:
        return Traffic(0)
    shape = ModelShape.from_model(config.model)
    depth = len(shape.mtp_blocks)
    logits = depth + (DIVERGENCE_PASSES if config.training.needs.teacher_logits else 1)
    stream = (1 + depth) * HEAD_PASSES * work.stream_tokens * shape.hidden * work.itemsize
    layers = (sublayer_traffic(config, layer, work) for block in shape.mtp_blocks for layer in block)
    return sum(layers, Traffic(work.bytes(logits * shape.vocab_size) + stream))
