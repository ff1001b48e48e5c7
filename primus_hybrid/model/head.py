"""The end of the model for one micro-batch, from which an objective takes what it needs."""

import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
)
from torch import Tensor

from primus_hybrid.config import Config
from primus_hybrid.kernels.divergence import Projection, linear_divergence
from primus_hybrid.model.runtime import Runtime


class Head:
    """Depth 0 is the main head, and depth d the d-th of MTP. T is the number of tokens in the micro-batch's share.

    All tensor-parallel ranks get the same values, so a loss made from them is right in every layout.
    """

    def __init__(self, states: tuple[Tensor, ...], weight: Tensor, config: Config, runtime: Runtime) -> None:
        self.config, self.depths = config, len(states)
        self.unscaled = False
        """The trainer sets it where the main head's sum is known to enter the loss as it is."""
        self._states, self._weight, self._kernels, self._tp = states, weight, runtime.kernels, runtime.groups.tp

    def _for_own_vocabulary(self, depth: int) -> Tensor:
        # Each rank's share of the vocabulary gives a share of this gradient; both of these sum them.
        state, divisor = self._states[depth], self.config.model.logits_scaling
        state = state if divisor == 1 else state / divisor
        if self.config.parallel.sequence_parallel:
            state = gather_from_sequence_parallel_region(state, group=self._tp)
        elif self._tp.size() > 1:
            state = copy_to_tensor_model_parallel_region(state, self._tp)
        return state.flatten(0, 1)

    def hidden(self, depth: int = 0) -> Tensor:
        """[T, hidden_size], after the final norm."""
        state = self._states[depth]
        if self.config.parallel.sequence_parallel:
            state = gather_from_sequence_parallel_region(state, tensor_parallel_output_grad=False, group=self._tp)
        return state.flatten(0, 1)

    def logits(self, depth: int = 0) -> Tensor:
        """[T, vocab_size]. They take far more memory than `cross_entropy` does."""
        own = F.linear(self._for_own_vocabulary(depth), self._weight)
        whole = own if self._tp.size() == 1 else gather_from_tensor_model_parallel_region(own, self._tp)
        return whole[:, : self.config.model.vocab_size]

    def cross_entropy(
        self, labels: Tensor, weights: Tensor, depth: int = 0, z_loss: float = 0
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the losses, with any z-loss, and each token's plain loss [T] without a gradient."""
        group, state = self._tp if self._tp.size() > 1 else None, self._for_own_vocabulary(depth)
        settings = self.config.model.vocab_size, group, z_loss, self.unscaled and depth == 0
        return self._kernels.linear_cross_entropy(state, self._weight, labels, weights, *settings)

    def projection(self, vocab_size: int) -> Projection:
        """What this rank's share of the main head's logits is made of. Only the first `vocab_size` ids count."""
        return Projection(self._for_own_vocabulary(0), self._weight, vocab_size)

    def divergence(
        self, teacher: Projection, labels: Tensor, weights: Tensor, ce_weight: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sum of the mixed losses, and each token's KL and plain loss [T] without a gradient."""
        own, group = self.projection(self.config.model.vocab_size), self._tp if self._tp.size() > 1 else None
        return linear_divergence(own, teacher, labels, weights, ce_weight, group, self.unscaled)
