"""Shapes of the dense MLP and the mixture of experts."""

from dataclasses import dataclass
from typing import Self

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import Activations, LayerShape, TensorSpec, Workload, rows_spec


@dataclass(frozen=True)
class MLPShape(LayerShape):
    hidden: int
    width: int
    limit: float | None = None

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(model.hidden_size, model.ffn_hidden_size)

    def tensors(self) -> dict[str, TensorSpec]:
        return {
            "gate_proj": TensorSpec((self.width, self.hidden)),
            "up_proj": TensorSpec((self.width, self.hidden)),
            "down_proj": TensorSpec((self.hidden, self.width), split=1),
        }

    def fp8_saving(self) -> int:
        return self.width

    def activations(self, work: Workload) -> Activations:
        if work.gpu:
            return Activations(work.bytes(3 * self.width), work.bytes(2 * self.width))
        return Activations(work.bytes((5 if self.limit else 3) * self.width), work.bytes(1.5 * self.width))


@dataclass(frozen=True)
class MoEShape(LayerShape):
    hidden: int
    experts: int
    width: int
    top_k: int
    limit: float | None
    shared: MLPShape | None

    @classmethod
    def from_model(cls, model: ModelConfig, index: int = 0) -> Self:
        """`index` counts the `E` layers of the pattern."""

        def limit(limits: list[float]) -> float | None:
            return (limits[index % len(limits)] or None) if limits else None

        width = model.moe_shared_expert_intermediate_size
        return cls(
            model.hidden_size,
            model.num_experts,
            model.moe_ffn_hidden_size,
            model.moe_router_topk,
            limit(model.moe_swiglu_limits),
            MLPShape(model.hidden_size, width, limit(model.moe_shared_swiglu_limits)) if width else None,
        )

    def tensors(self) -> dict[str, TensorSpec]:
        tensors = {
            "router": rows_spec(self.experts, self.hidden, split=None),
            "expert_bias": TensorSpec((self.experts,), split=None, init="zeros", fp32=True, trained=False),
        }
        for name, spec in MLPShape(self.hidden, self.width).tensors().items():
            tensors[f"experts.{{}}.{name}"] = TensorSpec(spec.shape, split=None, experts=self.experts)
        if self.shared:
            tensors |= {f"shared_experts.{name}": spec for name, spec in self.shared.tensors().items()}
        return tensors

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.width * self.experts

    @property
    def idle_parameters(self) -> int:
        """Weights of the experts that a token does not meet."""
        return 3 * self.hidden * self.width * (self.experts - self.top_k)

    def matrix_weights(self) -> int:
        return super().matrix_weights() - self.idle_parameters

    def activations(self, work: Workload) -> Activations:
        """Under an even load. Experts are not split by TP: each rank sends its own tokens to them."""
        shared = self.shared.activations(work) if self.shared else Activations(0)
        copies = work.stream_tokens * self.top_k * work.itemsize
        kept = copies * (self.hidden + (6 if self.limit else 4) * self.width)
        router = work.stream_tokens * self.experts * 4
        # Under EP, Megatron holds the copies as sent and as received while the experts' output is sorted back.
        scratch = (4 if work.gpu else 2.5) * copies * self.hidden
        return Activations(shared.kept + kept + router, max(shared.scratch, scratch))
