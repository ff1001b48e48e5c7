"""Train a hybrid with a mixer of your own: here, gated causal convolutions under the symbol C.

    python recipes/custom_mixer.py train_iters=50
    torchrun --nproc-per-node 2 recipes/custom_mixer.py tensor_model_parallel_size=2

The shape names the tensors. Their initial values, sharding, checkpoints and place in the plan follow from it, and
`to_heads`, `for_own_heads` and `to_tokens` are all that context parallelism needs.
"""

import sys
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from primus_hybrid import (
    Activations,
    Documents,
    Layer,
    LayerContext,
    LayerShape,
    ModelConfig,
    TensorSpec,
    Workload,
    load_config,
    register_mixer,
    train,
)

WIDTH = 4


@dataclass(frozen=True)
class GatedConvShape(LayerShape):
    hidden: int

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(model.hidden_size)

    def tensors(self) -> dict[str, TensorSpec]:
        square = (self.hidden, self.hidden)
        return {
            "x_proj": TensorSpec(square),
            "gate_proj": TensorSpec(square),
            "conv": TensorSpec((self.hidden, WIDTH), init="uniform", fan_in=WIDTH, elementwise=True),
            "o_proj": TensorSpec(square, split=1),
        }

    def heads(self) -> dict[str, int]:
        return {"hidden_size": self.hidden}

    def activations(self, work: Workload) -> Activations:
        return Activations(kept=5 * work.tokens * self.hidden / work.tp * work.itemsize)


class GatedConv(Layer):
    def __init__(self, shape: GatedConvShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.in_proj = self.column("x_proj", "gate_proj")
        self.conv = self.parameter("conv")
        self.o_proj = self.row("o_proj")

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        x, gate = self.in_proj(x)[0].chunk(2, -1)
        mixed = self.kernels.causal_conv(self.to_heads(x, documents), self.for_own_heads(self.conv), None, documents)
        return self.o_proj(self.to_tokens(mixed) * gate.sigmoid())[0]


# At the top level, so that every rank which imports this file knows the symbol.
register_mixer("C", GatedConvShape, GatedConv)

if __name__ == "__main__":
    train(load_config("quickstart", ["hybrid_layer_pattern=C-K-C-+-", "run_dir=runs/custom_mixer", *sys.argv[1:]]))
