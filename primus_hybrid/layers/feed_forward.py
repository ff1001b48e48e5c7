"""The dense MLP, and Megatron-Core's mixture of experts over our grouped products."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn

from primus_hybrid.compat.dispatcher import FusedDispatcher
from primus_hybrid.compat.megatron import Router
from primus_hybrid.kernels import Documents, Kernels
from primus_hybrid.layers.base import Layer, LayerContext
from primus_hybrid.shapes import MLPShape, MoEShape
from primus_hybrid.shapes.base import FP8_ALIGNMENT


def _activate(x: Tensor, shape: MLPShape, kernels: Kernels) -> Tensor:
    return F.relu(x).square() if shape.squared_relu else kernels.swiglu(x, shape.limit)


class MLP(Layer):
    cacheable = True

    def __init__(self, shape: MLPShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.shape = shape
        self.in_proj = self.column(*shape.inputs)
        self.down_proj = self.row("down_proj")

    def forward(self, x: Tensor, documents: Documents | None = None) -> Tensor:
        return self.down_proj(_activate(self.in_proj(x)[0], self.shape, self.kernels))[0]


class GroupedLinear(nn.Module):
    """One matrix for each of this rank's experts."""

    def __init__(self, experts: int, inputs: int, outputs: int, context: LayerContext) -> None:
        super().__init__()
        self.kernels = context.kernels
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs, dtype=context.megatron.params_dtype))
        set_tensor_model_parallel_attributes(self.weight, True, 0, 1)
        # Experts are not split by TP. Where their copies are not the dense layers', Megatron must reduce them apart.
        self.weight.allreduce = context.groups.ep.size() * context.groups.tp.size() == 1  # type: ignore[attr-defined]
        self.holders = [(self.weight, range(experts))]

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.kernels.grouped_linear(x, self.weight, counts)


class TransformerEngineGroupedLinear(nn.Module):
    """The same through Transformer Engine, which also computes it in FP8."""

    def __init__(self, experts: int, inputs: int, outputs: int, context: LayerContext) -> None:
        super().__init__()
        config = context.megatron
        self.alignment = FP8_ALIGNMENT if config.fp8 else 1
        self.linear = (
            context.transformer_engine.grouped_mlp_modules(True)
            .keywords["submodules"]
            .linear_fc1(
                experts,
                inputs,
                outputs,
                config=config,
                init_method=config.init_method,
                bias=False,
                skip_bias_add=False,
                is_expert=True,
                pg_collection=context.groups,
            )
        )
        self.holders = [(getattr(self.linear, f"weight{index}"), range(index, index + 1)) for index in range(experts)]

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        sizes = counts.tolist()
        if all(size % self.alignment == 0 for size in sizes):
            return self.linear(x, sizes)[0]
        padded = [F.pad(part, (0, 0, 0, -len(part) % self.alignment)) for part in x.split(sizes)]
        padded_sizes = [len(part) for part in padded]
        outputs = self.linear(torch.cat(padded), padded_sizes)[0].split(padded_sizes)
        return torch.cat([output[:size] for output, size in zip(outputs, sizes, strict=True)])


def _uses_transformer_engine(context: LayerContext) -> bool:
    """On ROCm, Transformer Engine launches one product for each expert, so it serves only for FP8 there."""
    has_own = torch.version.hip is not None and context.kernels.fuses("experts") and not context.megatron.fp8
    return context.transformer_engine is not None and not has_own


class Experts(nn.Module):
    def __init__(self, count: int, shape: MLPShape, context: LayerContext) -> None:
        super().__init__()
        self.kernels, self.shape = context.kernels, shape
        linear = TransformerEngineGroupedLinear if _uses_transformer_engine(context) else GroupedLinear
        self.in_proj = linear(count, shape.hidden, len(shape.inputs) * shape.width, context)
        self.down_proj = linear(count, shape.width, shape.hidden, context)

    def forward(self, x: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        hidden = _activate(self.in_proj(x, counts), self.shape, self.kernels)
        return self.down_proj((hidden * weights[:, None]).to(x.dtype), counts), None


class WholeLinear(nn.Module):
    """A matrix that every tensor-parallel rank holds whole, and applies to its own tokens."""

    def __init__(self, weight: nn.Parameter, context: LayerContext) -> None:
        super().__init__()
        self.weight = weight
        weight.sequence_parallel = context.megatron.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(x, self.weight), None


class GatedExpert(nn.Module):
    def __init__(self, mlp: MLP, gate: WholeLinear) -> None:
        super().__init__()
        self.mlp, self.gate = mlp, gate

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x) * self.gate(x)[0].sigmoid()


class MoE(Layer):
    cacheable = True

    def __init__(self, shape: MoEShape, context: LayerContext) -> None:
        super().__init__(shape, context)

        def shared_expert(**_: Any) -> nn.Module:
            assert shape.shared is not None
            mlp = MLP(shape.shared, context)
            for tensor, parts in mlp.parts.items():
                self.adopt(tensor, *(f"shared_experts.{name}" for name, _ in parts))
            return GatedExpert(mlp, WholeLinear(self.parameter("shared_gate"), context)) if shape.shared_gate else mlp

        submodules = MoESubmodules(lambda count, *_, **__: Experts(count, shape.expert, context), shared_expert, Router)
        self.moe = MoELayer(self.config, submodules, context.layer_number, context.groups, context.in_mtp)
        if self.kernels.fuses("routing"):
            from primus_hybrid.kernels.gpu import routing  # Only after the choice of Triton's interpreter.

            self.moe.token_dispatcher = FusedDispatcher(self.moe, context.groups, routing)
        self.adopt(self.moe.router.weight, "router")
        if shape.expert_bias:
            self.adopt(self.moe.router.expert_bias, "expert_bias")
        if shape.latent:
            # Megatron would make these two with Transformer Engine, so it hears of them only now.
            self.moe.config = copy.copy(self.config)
            self.moe.config.moe_latent_size = shape.latent
            self.moe.fc1_latent_proj = WholeLinear(self.parameter("latent_down_proj"), context)
            self.moe.fc2_latent_proj = WholeLinear(self.parameter("latent_up_proj"), context)
        experts, first = self.moe.experts, self.moe.local_expert_indices[0]
        for linear, names in ((experts.in_proj, shape.expert.inputs), (experts.down_proj, ("down_proj",))):
            for weight, held in linear.holders:
                self.parts[weight] = [
                    (f"experts.{first + index}.{name}", self.specs[f"experts.{{}}.{name}"])
                    for index in held
                    for name in names
                ]

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        self.moe.router.set_batch(documents.rows, documents.length, documents.padding)
        return self.moe(x)[0]
