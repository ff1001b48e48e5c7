"""Shapes of the dense MLP and the mixture of experts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.shapes.base import Activations, LayerShape, TensorSpec, Traffic, Workload, rows_spec


@dataclass(frozen=True)
class MLPShape(LayerShape):
    hidden: int
    width: int
    limit: float | None = None
    squared_relu: bool = False

    @classmethod
    def from_model(cls, model: ModelConfig) -> Self:
        return cls(model.hidden_size, model.ffn_hidden_size, squared_relu=model.squared_relu)

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("up_proj",) if self.squared_relu else ("gate_proj", "up_proj")

    def tensors(self) -> dict[str, TensorSpec]:
        tensors = {name: TensorSpec((self.width, self.hidden)) for name in self.inputs}
        return tensors | {"down_proj": TensorSpec((self.hidden, self.width), split=1)}

    def fp8_saving(self) -> int:
        return self.width

    def traffic(self, work: Workload) -> Traffic:
        return Traffic(work.bytes((14 if self.squared_relu else 8) * self.width))

    def activations(self, work: Workload) -> Activations:
        if self.squared_relu:
            return Activations(work.bytes(2 * self.width), work.bytes(2 * self.width))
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
    squared_relu: bool = False
    latent: int | None = None
    shared_gate: bool = False
    expert_bias: bool = True

    @classmethod
    def from_model(cls, model: ModelConfig, index: int = 0) -> Self:
        """`index` counts the `E` layers of the pattern."""

        def limit(limits: list[float]) -> float | None:
            return (limits[index % len(limits)] or None) if limits else None

        width, relu = model.moe_shared_expert_intermediate_size, model.squared_relu
        return cls(
            model.hidden_size,
            model.num_experts,
            model.moe_ffn_hidden_size,
            model.moe_router_topk,
            limit(model.moe_swiglu_limits),
            MLPShape(model.hidden_size, width, limit(model.moe_shared_swiglu_limits), relu) if width else None,
            relu,
            model.moe_latent_size,
            model.moe_shared_expert_gate,
            model.moe_router_score_function == "sigmoid",
        )

    @cached_property
    def expert(self) -> MLPShape:
        return MLPShape(self.latent or self.hidden, self.width, self.limit, self.squared_relu)

    def tensors(self) -> dict[str, TensorSpec]:
        tensors = {"router": rows_spec(self.experts, self.hidden, split=None, role="output")}
        if self.expert_bias:
            tensors["expert_bias"] = TensorSpec((self.experts,), split=None, init="zeros", fp32=True, trained=False)
        if self.latent:
            tensors["latent_down_proj"] = TensorSpec((self.latent, self.hidden), split=None)
            tensors["latent_up_proj"] = TensorSpec((self.hidden, self.latent), split=None)
        if self.shared_gate:
            tensors["shared_gate"] = rows_spec(1, self.hidden, split=None, role="output")
        for name, spec in self.expert.tensors().items():
            tensors[f"experts.{{}}.{name}"] = TensorSpec(spec.shape, split=None, experts=self.experts)
        if self.shared:
            tensors |= {f"shared_experts.{name}": spec for name, spec in self.shared.tensors().items()}
        return tensors

    @property
    def expert_parameters(self) -> int:
        return self.expert.parameters() * self.experts

    @property
    def idle_parameters(self) -> int:
        """Weights of the experts that a token does not meet."""
        return self.expert.parameters() * (self.experts - self.top_k)

    def matrix_weights(self) -> int:
        return super().matrix_weights() - self.idle_parameters

    def traffic(self, work: Workload) -> Traffic:
        router, sorting = 44 * self.experts, 4 * (self.top_k + 1) * self.expert.hidden
        # Each expert's activation, and its product with the router's weight in fp32.
        experts = self.top_k * self.width * (8 + 26)
        routed = work.stream_tokens * work.itemsize * (router + sorting + experts + 9 * self.hidden)
        return Traffic(routed + (self.shared.traffic(work).other if self.shared else 0))

    def activations(self, work: Workload) -> Activations:
        """Under an even load. Experts are not split by TP: each rank sends its own tokens to them."""
        shared = self.shared.activations(work) if self.shared else Activations(0)
        copies = work.stream_tokens * self.top_k * work.itemsize
        kept = copies * (self.expert.hidden + (6 if self.limit else 3 if self.squared_relu else 4) * self.width)
        kept += work.stream_tokens * work.itemsize * ((self.latent or 0) + (self.hidden if self.shared_gate else 0))
        router = work.stream_tokens * self.experts * 4
        # Under EP, Megatron holds the copies as sent and as received while the experts' output is sorted back.
        scratch = (4 if work.gpu else 2.5) * copies * self.expert.hidden
        return Activations(shared.kept + kept + router, max(shared.scratch, scratch))
