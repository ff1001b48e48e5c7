"""Sizes of layers and models, free of torch. Initial weights, checkpoints, exports and the planner follow from them."""

from primus_hybrid.shapes.attention import AttentionShape, MLAShape
from primus_hybrid.shapes.base import Activations, LayerShape, TensorSpec, Workload
from primus_hybrid.shapes.feed_forward import MLPShape, MoEShape
from primus_hybrid.shapes.mamba import Mamba2Shape
from primus_hybrid.shapes.recurrent import DeltaShape, GDNShape, KDAShape
from primus_hybrid.shapes.stack import ModelShape, padded_vocab_size

__all__ = [
    "Activations",
    "AttentionShape",
    "DeltaShape",
    "GDNShape",
    "KDAShape",
    "LayerShape",
    "MLAShape",
    "MLPShape",
    "Mamba2Shape",
    "MoEShape",
    "ModelShape",
    "TensorSpec",
    "Workload",
    "padded_vocab_size",
]
