"""The norms of the residual stream, of queries and of keys."""

import torch
from torch import Tensor, nn
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.utils import set_weight_attrs

from primus_hybrid_vllm.settings import Settings


def rms_norm(s: Settings, size: int) -> RMSNorm:
    """A zero-centred scale lies near 1, where bf16 would round away much of what it has learnt."""
    return RMSNorm(size, s.layernorm_epsilon, dtype=torch.float32 if s.layernorm_zero_centered_gamma else None)


class NormAcrossHeads(nn.Module):
    """One RMSNorm over the heads of all ranks. Ranks may hold copies of a head, which leave the mean as it is."""

    def __init__(self, size: int, local_size: int, epsilon: float) -> None:
        super().__init__()
        self.size, self.epsilon, self.ranks = size, epsilon, get_tensor_model_parallel_world_size()
        self.weight = nn.Parameter(torch.ones(local_size, dtype=torch.float32))
        set_weight_attrs(self.weight, {"weight_loader": self._load})

    def _load(self, parameter: nn.Parameter, whole: Tensor) -> None:
        shares = whole.split(len(parameter))
        parameter.data.copy_(shares[get_tensor_model_parallel_rank() * len(shares) // self.ranks])

    def forward(self, x: Tensor) -> Tensor:
        mean_square = x.float().square().mean(-1, keepdim=True)
        if self.ranks > 1:
            mean_square = tensor_model_parallel_all_reduce(mean_square) / self.ranks
        return (x * torch.rsqrt(mean_square + self.epsilon) * self.weight).to(x.dtype)
