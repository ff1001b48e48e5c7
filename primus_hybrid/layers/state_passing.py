"""Context parallelism in which a rank keeps its own tokens, and learns only the state that they begin from.

A share of tokens maps the state that enters it affinely: `S_out = M S_in + B`. Each rank scans its share from a state
of zero, the ranks gather every M and B, and each adds to its outputs what its `S_in` contributes. This takes nothing
but the ordinary kernels, so it is the same on every device.
"""

from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from primus_hybrid.kernels import Documents, Kernels
from primus_hybrid.kernels.documents import DocumentSlice
from primus_hybrid.layers.base import Layer, LayerContext
from primus_hybrid.shapes import LayerShape

PROBE_LENGTH = 1024
"""Of a probe that the kernel will normalise, so that the epsilon of that norm leaves no trace."""


def _folded(transition: Tensor, addend: Tensor, group: ProcessGroup, ranks: range) -> Tensor:
    """What the maps `transition @ state + addend` of these ranks, in this order, make of a state of zero."""
    own = torch.cat([transition, addend], -1)
    gathered = own.new_empty(group.size(), *own.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), own, group=group)
    transitions, addends = gathered.split([transition.shape[-1], addend.shape[-1]], -1)
    state = torch.zeros_like(addend)
    for rank in ranks:
        state = torch.baddbmm(addends[rank], transitions[rank], state)
    return state


class _EnteringState(torch.autograd.Function):
    """`S_in` [H, K, V] from this rank's M [H, K, K] and B [H, K, V], all in fp32."""

    @staticmethod
    def forward(ctx: Any, transition: Tensor, addend: Tensor, group: ProcessGroup) -> Tensor:
        state = _folded(transition, addend, group, range(group.rank()))
        ctx.save_for_backward(transition, state)
        ctx.group = group
        return state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_state: Tensor) -> tuple[Tensor, Tensor, None]:
        (transition, state), group = ctx.saved_tensors, ctx.group
        d_leaving = _folded(transition.mT, d_state, group, range(group.size() - 1, group.rank(), -1))
        return d_leaving @ state.mT, d_leaving, None


class StatePassing:
    """Stands in for a layer's kernels. It takes one row, this rank's share, and gives that share of the results."""

    def __init__(self, kernels: Kernels, group: ProcessGroup) -> None:
        self._kernels, self._group = kernels, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def fuses(self, fusion: str) -> bool:
        """`delta_rule` pads the log-decay, so that has to exist."""
        return fusion != "decay" and self._kernels.fuses(fusion)

    def _with_earlier_tokens(self, x: Tensor, count: int, share: DocumentSlice) -> tuple[Tensor, Documents]:
        """The first rank is given the last one's tokens, which its first document never sees."""
        ends = gather_from_sequence_parallel_region(x[:, -count:].contiguous(), group=self._group)
        earlier = ends[self._group.rank() - 1, None]
        return torch.cat([earlier, x], 1), share.whole.part(share.first - count, share.first + share.length)

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, share: DocumentSlice) -> Tensor:
        x, documents = self._with_earlier_tokens(x, weight.shape[1] - 1, share)
        return self._kernels.causal_conv(x, weight, bias, documents)[:, -share.length :]

    def conv_split(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        widths: tuple[int, ...],
        head_dim: int | None,
        copies: int,
        share: DocumentSlice,
    ) -> tuple[Tensor, ...]:
        x, documents = self._with_earlier_tokens(x, weight.shape[1] - 1, share)
        parts = self._kernels.conv_split(x, weight, bias, widths, head_dim, copies, documents)
        return tuple(part[:, -share.length :] for part in parts)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, share: DocumentSlice, unit: bool = False
    ) -> Tensor:
        """K further value channels follow what becomes of the entering state.

        K tokens before the share write the state [0, I], and K after it read out what that has become, [B, M].
        """
        width, values = k.shape[-1], v.shape[-1]
        identity = torch.eye(width, dtype=k.dtype, device=k.device)[None, :, None]
        probes = (identity * (1 if unit else PROBE_LENGTH)).expand(-1, -1, k.shape[2], -1)
        v = F.pad(v, (0, width, 0, 0, width, width))
        v[:, :width, :, values:] = identity
        beta = F.pad(beta, (0, 0, width, width))
        beta[:, :width] = 1
        out = self._kernels.delta_rule(
            torch.cat([probes, q, probes], 1),
            torch.cat([probes, k, probes], 1),
            v,
            F.pad(log_decay, (0, 0) * (log_decay.dim() - 2) + (width, width)),
            beta,
            share.whole.part(share.first, share.first + share.length, margin=width),
            unit,
        )
        _, own, leaving = out.squeeze(0).split([width, share.length, width])
        addend, transition = (leaving.transpose(0, 1).float() * width**0.5).split([values, width], -1)
        state = _EnteringState.apply(transition.contiguous(), addend, self._group)
        from_zero, reach = own.transpose(0, 1).split([values, width], -1)
        return torch.baddbmm(from_zero, reach.contiguous(), state.to(out.dtype)).transpose(0, 1)[None]

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, share: DocumentSlice
    ) -> Tensor:
        """M is one number a head, so B and the entering state's part are one product each."""
        from_zero = self._kernels.state_space(x, dt, a, b, c, d, share)
        x, dt, b, c = (tensor.squeeze(0) for tensor in (x, dt, b, c))
        (continues, in_last), log_decay = share.open_ends, dt * a
        left_of_entering = log_decay.cumsum(0).exp() * continues[:, None]
        # Summed from the end, where the tokens count most, so that a long share loses nothing to rounding.
        after = F.pad(log_decay[1:].flip(0).cumsum(0).flip(0), (0, 0, 0, 1))
        written = x * (after.exp() * dt * in_last[:, None]).to(x.dtype)[..., None]
        addend = torch.einsum("tgv,tgn->gvn", written.view(len(x), b.shape[1], -1), b)
        heads = len(a)
        transition = left_of_entering[-1].view(heads, 1, 1)
        state = _EnteringState.apply(transition, addend.float().reshape(heads, 1, -1), self._group)
        read = torch.einsum("tgn,gvn->tgv", c, state.view(addend.shape).to(c.dtype)).reshape(x.shape)
        return from_zero.addcmul(read, left_of_entering.to(x.dtype)[..., None])


class RecurrentMixer(Layer):
    """A mixer of convolutions and scans, which can share a micro-batch by heads or by passing its state."""

    def __init__(self, shape: LayerShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        if context.passes_state:
            self.head_ranks = 1
            self.kernels = cast(Kernels, StatePassing(context.kernels, self.cp_group))

    def scanned(self, documents: Documents) -> Documents:
        """The documents that this rank's kernels see: all, or its own slice if the ranks pass state."""
        if self.context.passes_state and not self.is_decoding:
            return documents.share(self.cp_group.rank(), self.cp_group.size())
        return documents
