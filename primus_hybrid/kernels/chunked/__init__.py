"""The PyTorch back end: batched matrix products over chunks of tokens. Tuned for CPUs; runs on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from primus_hybrid.kernels.attention import attention
from primus_hybrid.kernels.chunked import recurrences, steps
from primus_hybrid.kernels.chunked.convolution import CausalConv
from primus_hybrid.kernels.chunked.experts import ChunkedGroupedLinear
from primus_hybrid.kernels.chunked.pointwise import ChunkedRMSNorm, ChunkedSwiGLU
from primus_hybrid.kernels.cross_entropy import TorchSoftmax, linear_cross_entropy
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import GateActivation
from primus_hybrid.kernels.reference import ReferenceKernels


class ChunkedKernels(ReferenceKernels):
    """What it does not replace, such as `log_decay` and RoPE, is the reference's formula, which needs no more."""

    name = "chunked"
    chunk = 32
    """Tokens a chunk, a power of two. The fastest on a CPU for heads of 64 channels."""

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        return CausalConv.apply(x, weight, bias, documents)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        return recurrences.delta_rule(q, k, v, log_decay, beta, documents, self.chunk, unit)

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, documents: Documents
    ) -> Tensor:
        skip = torch.zeros_like(a) if d is None else d
        return recurrences.state_space(x, dt, a, b, c, skip, documents, self.chunk)

    @torch.no_grad()
    def delta_rule_from(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, unit: bool = False
    ) -> Tensor:
        if v.shape[1] == 1:
            return steps.delta_rule(state, q, k, v, log_decay, beta, unit)
        return recurrences.delta_rule(q, k, v, log_decay, beta, state, self.chunk, unit)

    @torch.no_grad()
    def state_space_from(
        self, state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None
    ) -> Tensor:
        if x.shape[1] == 1:
            return steps.state_space(state, x, dt, a, b, c, d)
        return recurrences.state_space(x, dt, a, b, c, torch.zeros_like(a) if d is None else d, state, self.chunk)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Documents, window: int = 0) -> Tensor:
        return attention(q, k, v, scale, documents, self.unfused, window)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return ChunkedRMSNorm.apply(x, weight, eps)

    def norm_then_gate(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: GateActivation) -> Tensor:
        return ChunkedRMSNorm.apply(x, weight, eps) * (torch.sigmoid(gate) if activation == "sigmoid" else F.silu(gate))

    def gate_then_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int) -> Tensor:
        gated = (x * F.silu(gate)).unflatten(-1, (groups, -1))
        return ChunkedRMSNorm.apply(gated, weight.view(groups, -1), eps).flatten(-2)

    def swiglu(self, x: Tensor, limit: float | None = None) -> Tensor:
        return ChunkedSwiGLU.apply(x) if limit is None else super().swiglu(x, limit)

    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        return ChunkedGroupedLinear.apply(x, weight, counts.tolist())

    def linear_cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        vocab_size: int,
        group: ProcessGroup | None = None,
        z_loss: float = 0,
        unscaled: bool = False,
    ) -> tuple[Tensor, Tensor]:
        settings = vocab_size, group, TorchSoftmax, z_loss, unscaled
        return linear_cross_entropy(hidden, weight, labels, token_weights, *settings)
