"""Megatron-Core's all-to-all dispatcher with our permutations. Its own fused ones need Transformer Engine."""

from types import ModuleType
from typing import Any

from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


class FusedDispatcher(MoEAlltoAllTokenDispatcher):
    """The counting, the exchanges and the one wait of the host stay Megatron's."""

    tokens_per_expert: Tensor

    def __init__(self, layer: Any, groups: Any, routing: ModuleType) -> None:
        """`routing` is the module of the kernels."""
        super().__init__(layer.num_local_experts, layer.local_expert_indices, layer.config, groups)
        assert self.tp_size == 1 and self.config.moe_expert_capacity_factor is None and not layer.shared_expert_overlap
        self.routing = routing
        self.merges = self.ep_size > 1 and self.num_local_experts > 1

    def _reach(self, point: str) -> None:
        self.tokens_per_expert = self._maybe_dtoh_and_synchronize(point, self.tokens_per_expert)

    def dispatch_preprocess(self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self.hidden_shape = hidden_states.shape
        self.tokens_per_expert = self.preprocess(routing_map)
        self._reach("before_permutation_1")
        tokens, top_k = hidden_states.flatten(0, -2), self.config.moe_router_topk
        copies, weights, self.places = self.routing.sort_by_expert(tokens, probs, routing_map, top_k)
        return copies, weights

    def dispatch_postprocess(self, copies: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self._reach("before_permutation_2")
        if self.merges:
            counts = self.num_global_tokens_per_local_expert
            copies, weights, self.merged_places = self.routing.merge_senders(copies, weights, counts)
        self._reach("before_finish")
        return copies, self.tokens_per_expert, weights

    def combine_preprocess(self, copies: Tensor) -> Tensor:
        return self.routing.Collect.apply(copies, self.merged_places) if self.merges else copies

    def combine_postprocess(self, copies: Tensor) -> Tensor:
        return self.routing.Collect.apply(copies, self.places).view(self.hidden_shape)
