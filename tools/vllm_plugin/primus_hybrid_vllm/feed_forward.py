"""MLPs and mixtures of experts."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import ReLUSquaredActivation, SiluAndMul, SwigluStepAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear

from primus_hybrid_vllm import loading
from primus_hybrid_vllm.attention import PLAIN
from primus_hybrid_vllm.config import settings_of
from primus_hybrid_vllm.settings import Settings


class MLP(nn.Module):
    def __init__(self, s: Settings, width: int, limit: float, prefix: str) -> None:
        super().__init__()
        self.inputs = ("up_proj",) if s.squared_relu else ("gate_proj", "up_proj")
        widths = [width] * len(self.inputs)
        self.in_proj = MergedColumnParallelLinear(s.hidden_size, widths, **PLAIN, prefix=f"{prefix}.in_proj")
        if s.squared_relu:
            self.activation = ReLUSquaredActivation()
        else:
            self.activation = SwigluStepAndMul(limit) if limit else SiluAndMul()
        self.down_proj = RowParallelLinear(width, s.hidden_size, **PLAIN, prefix=f"{prefix}.down_proj")

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.in_proj(x)))

    def slots(self) -> loading.Slots:
        return loading.fused(self.inputs, self.in_proj) | loading.linear("down_proj", self.down_proj)


class Experts(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        self.settings = s = settings_of(vllm_config)
        derived, hidden = vllm_config.model_config.hf_config.derived, s.hidden_size
        limit = 0 if s.squared_relu else derived["swiglu_limits"][index]
        fp32 = {"out_dtype": torch.float32, "params_dtype": torch.float32}
        self.gate = GateLinear(hidden, s.num_experts, **fp32, prefix=f"{prefix}.gate")
        self.expert_bias = None
        if s.moe_router_score_function == "sigmoid":
            self.expert_bias = nn.Parameter(torch.empty(s.num_experts, dtype=torch.float32))
        # Under "silu" vLLM would apply a limit before the SiLU. Training applies it after, as "swiglustep" does.
        gated = "swiglustep" if limit else "silu"
        self.experts = FusedMoEFactory(
            num_experts=s.num_experts,
            top_k=s.moe_router_topk,
            hidden_size=s.moe_latent_size or hidden,
            intermediate_size=s.moe_ffn_hidden_size,
            activation="relu2_no_mul" if s.squared_relu else gated,
            swiglu_limit=limit or None,
            ckpt_names=("up_proj", "down_proj", None) if s.squared_relu else ("gate_proj", "down_proj", "up_proj"),
            custom_routing_function=self._route,
            renormalize=not s.moe_router_pre_softmax,
            router_logits_dtype=torch.float32,
            prefix=f"{prefix}.experts",
        )
        self.latent_down_proj = self.latent_up_proj = self.shared_experts = self.shared_gate = None
        if latent := s.moe_latent_size:
            self.latent_down_proj = ReplicatedLinear(hidden, latent, **PLAIN, prefix=f"{prefix}.latent_down_proj")
            self.latent_up_proj = ReplicatedLinear(latent, hidden, **PLAIN, prefix=f"{prefix}.latent_up_proj")
        if width := s.moe_shared_expert_intermediate_size:
            self.shared_experts = MLP(s, width, derived["shared_swiglu_limits"][index], f"{prefix}.shared_experts")
            if s.moe_shared_expert_gate:
                self.shared_gate = ReplicatedLinear(hidden, 1, **PLAIN, prefix=f"{prefix}.shared_gate")

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        s = self.settings
        if s.moe_router_group_topk == s.moe_router_num_groups:
            return scores
        groups = scores.unflatten(-1, (s.moe_router_num_groups, -1))
        group_scores = groups.topk(s.moe_router_topk // s.moe_router_group_topk).values.sum(-1)
        penalties = torch.full_like(group_scores, -torch.inf).scatter(
            -1, group_scores.topk(s.moe_router_group_topk).indices, 0.0
        )
        return (groups + penalties[..., None]).flatten(1)

    def _route(
        self, hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts. vLLM's own routers rank a group by its best two, whatever `topk` is."""
        if self.expert_bias is None:
            scores, ranking = gating_output.softmax(-1), gating_output
        else:
            scores = gating_output.sigmoid()
            ranking = self._within_best_groups(scores + self.expert_bias)
        chosen = ranking.topk(topk).indices
        weights = scores.gather(-1, chosen)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights * self.settings.moe_router_topk_scaling_factor, chosen

    def forward(self, x: Tensor) -> Tensor:
        # The shared expert goes first, because the routed ones may overwrite their input.
        shared = None if self.shared_experts is None else self.shared_experts(x)
        if self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        inputs = x if self.latent_down_proj is None else self.latent_down_proj(x)
        routed = self.experts(hidden_states=inputs, router_logits=self.gate(x)[0])
        if self.latent_up_proj is not None:
            routed = self.latent_up_proj(routed)
        return routed if shared is None else routed + shared

    def _routed_slots(self) -> loading.Slots:
        s, stacked = self.settings, self.experts.routed_experts
        inner, outer = s.moe_ffn_hidden_size, s.moe_latent_size or s.hidden_size
        # vLLM calls the gate w1, the input w3 and the output w2. An input without a gate is w1.
        parts = {"up_proj": "w1"} if s.squared_relu else {"gate_proj": "w1", "up_proj": "w3"}
        slots = {}
        for expert in range(s.num_experts):
            for name, part in parts.items():
                slot = loading.into(stacked.w13_weight, (inner, outer), "w13_weight", part, expert)
                slots[f"experts.{expert}.{name}.weight"] = slot
            slot = loading.into(stacked.w2_weight, (outer, inner), "w2_weight", "w2", expert)
            slots[f"experts.{expert}.down_proj.weight"] = slot
        return slots

    def slots(self) -> loading.Slots:
        slots = loading.linear("gate", self.gate) | self._routed_slots()
        if self.expert_bias is not None:
            slots["gate.expert_bias"] = loading.into(self.expert_bias, self.expert_bias.shape)
        if self.shared_experts is not None:
            slots |= loading.prefixed("shared_experts", self.shared_experts.slots())
        for name in ("shared_gate", "latent_down_proj", "latent_up_proj"):
            if getattr(self, name) is not None:
                slots |= loading.linear(name, getattr(self, name))
        return slots
