"""Workarounds for Megatron-Core 0.21, and the few of its private structures that we read."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.extensions import transformer_engine
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

_inherited: list[Any] = []


def allow_mtp_without_transformer_engine() -> None:
    """Without Transformer Engine this test calls `isinstance` on a mock. We never build inference linears."""
    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False


def allow_transformer_engine_prereleases() -> None:
    """Megatron looks for Transformer Engine's autocast depth by version, and takes AMD's 2.15.0.dev0 for a 2.14."""
    manager: Any = transformer_engine.FP8GlobalStateManager if transformer_engine.HAVE_TE else None
    if hasattr(manager, "quantization_state"):
        transformer_engine._te_autocast_depth = lambda: manager.quantization_state.autocast_depth


def route_with_transformer_engine(wanted: bool) -> None:
    """Megatron's router multiplies through Transformer Engine wherever that is installed, whatever the config says."""
    moe_utils.te_general_gemm = transformer_engine.te_general_gemm if wanted else None


def drop_unused_head(chunk: Any) -> None:
    """With MTP, a last stage holds the embedding, yet allocates a head of its own even when the two are tied."""
    if chunk.share_embeddings_and_output_weights and chunk.mtp_process:
        chunk.output_layer.weight = None


def recompute_after_frozen_embedding(chunk: Any) -> None:
    """Megatron's recompute gives a layer no gradients unless the layer's input asks for one."""

    def ask(module: nn.Module, inputs: Any, stream: Tensor) -> Tensor:
        return stream.detach().requires_grad_() if torch.is_grad_enabled() and not stream.requires_grad else stream

    chunk.embedding.register_forward_hook(ask)


def await_weights(module: nn.Module) -> None:
    """For a module whose weight is used without calling it. Megatron gathers updated weights in a hook on the call."""
    for hook in module._forward_pre_hooks.values():
        hook(module, ())


class Router(TopKRouter):
    """Keeps the auxiliary loss as a sum over tokens, which adds up to the same figure in every layout.

    Padding is routed like any token, but counts neither in that loss nor in the experts' load.
    """

    aux_loss_sum: Tensor | float = 0.0
    aux_loss_scale: Tensor | float = 1.0
    """Multiplies the gradient of that sum."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.expert_bias is None:  # The load is reported all the same.
            self.local_tokens_per_expert = torch.zeros(self.num_experts, dtype=torch.int64)

    def set_batch(self, rows: int, length: int, padding: Tensor | None) -> None:
        """Describes the whole micro-batch, of which this rank is given one run of tokens."""
        self._rows, self._length = rows, length
        self._shard = self.cp_group.rank() * self.tp_group.size() + self.tp_group.rank()
        self._padding = None if padding is None else padding.view(self.tp_cp_group.size(), -1, 1)[self._shard]

    def _without_padding(self, by_token: Tensor) -> Tensor:
        return by_token if self._padding is None else by_token.masked_fill(self._padding, 0)

    def _apply_expert_bias(self, routing_map: Tensor, padding_mask: None = None) -> None:
        """Megatron compiles this count of tokens, which would make a Triton kernel that nothing checks."""
        if torch.is_grad_enabled():
            self.local_tokens_per_expert += self._without_padding(routing_map).sum(0)

    def _apply_seq_aux_loss(self, probs: Tensor, scores: Tensor, routing_map: Tensor, *_: Any, **__: Any) -> Tensor:
        """Megatron's needs every rank to hold a part of every sample."""
        scores, routing_map = self._without_padding(scores), self._without_padding(routing_map)
        first = self._shard * len(scores)
        row = torch.arange(first, first + len(scores), device=scores.device) // self._length
        counts = scores.new_zeros(self._rows, self.num_experts).index_add_(0, row, routing_map.to(scores.dtype))
        if self.tp_cp_group.size() > 1:
            torch.distributed.all_reduce(counts, group=self.tp_cp_group)
        if self._padding is not None:  # A padded row's counts are scaled up to those of a full one.
            counts *= self.topk * self._length / counts.sum(1, keepdim=True).clamp(min=1)
        loss = (scores * counts[row]).sum() * (self.num_experts / self.topk / self._length)
        self.aux_loss_sum = self.aux_loss_sum + loss.detach()
        return MoEAuxLossAutoScaler.apply(probs, loss * (self.config.moe_aux_loss_coeff * self.aux_loss_scale))


class DataParallel(DistributedDataParallel):
    """Megatron refuses to overlap a gradient that reached `main_grad` alone, unless a dummy stands in for it.

    Autograd would add such a dummy to the true gradient from any other use of the weight, and both would be dropped.
    """

    defers_scale = False
    """Leave the division by the number of tokens to the update, which reads every gradient anyway."""
    pending_scale: Tensor | None = None

    def zero_grad_buffer(self) -> None:
        super().zero_grad_buffer()
        self.pending_scale = None

    def scale_gradients(self, scaling_factor: Tensor) -> None:
        if self.defers_scale and self.pending_scale is None:
            self.pending_scale = scaling_factor.float().reshape(())
        else:
            super().scale_gradients(scaling_factor)

    def _make_backward_post_hook(self, param: nn.Parameter) -> Callable[..., None]:
        plain = super()._make_backward_post_hook(param)

        def hook(*_: Any) -> None:
            if param.grad is None and self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[param].register_grad_ready(param, self.force_all_reduce)
            else:
                plain()

        return hook


class _WiderInTraining:
    """A chunk's config as the schedules see it. They size what passes between stages by its `hidden_size`."""

    def __init__(self, chunk: Any, channels: int) -> None:
        vars(self).update(_chunk=chunk, _config=chunk.config, _channels=channels)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._config, name)
        return value + self._channels * self._chunk.training if name == "hidden_size" else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


def widen_pipeline(chunk: DataParallel, channels: int) -> None:
    """Lets so many further channels pass between stages in training. Megatron would have each send its shape first."""
    chunk.config = _WiderInTraining(chunk, channels)


class _NoRule(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


def drop_update_rule(optimizer: Any) -> dict[Tensor, float]:
    """Leaves one of Megatron's optimizers only its copying and gathering. Gives each master's share of the decay.

    Megatron would choose among three Adams by what is installed, each with its own state, and its Muon knows neither
    fused nor stacked matrices.
    """
    groups = optimizer.param_groups
    optimizer.optimizer = _NoRule([{"params": group["params"]} for group in groups], {})
    return {master: group["wd_mult"] for group in groups for master in group["params"]}


def drop_weight_copy(optimizer: Any) -> None:
    """For an update that writes the model's weights itself. Megatron would launch one more copy for each tensor."""
    optimizer._copy_main_params_to_model_params = lambda: None


def forget_inherited_groups() -> None:
    """For a forked process. Its parent's groups have lost their threads, so they are neither used nor destroyed."""
    if torch.distributed.is_initialized():
        _inherited.extend(torch.distributed.distributed_c10d._world.pg_map)
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def master_shards(optimizer: Any, parameters: list[nn.Parameter]) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
    """(parameter, start, master): the fp32 values that this rank updates, from `start` in the flattened parameter."""
    if isinstance(optimizer, DistributedOptimizer):
        owned = optimizer.model_float16_groups + optimizer.model_fp32_groups
        shards = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
        for group, masters in zip(owned, shards, strict=True):
            for parameter, master in zip(group, masters, strict=True):
                yield parameter, optimizer._get_model_param_range_map(parameter)["param"].start, master
    else:
        own = {master for group in optimizer.param_groups for master in group["params"]}
        for parameter in parameters:
            master = getattr(parameter, "main_param", parameter)
            if master in own:
                yield parameter, 0, master
