"""RMSNorm and LayerNorm. A norm that has a bias is a LayerNorm, which is torch's own on every device."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from primus_hybrid.kernels import Kernels
from primus_hybrid.kernels.interface import GateActivation


def normalise(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension."""
    if bias is None:
        return kernels.rms_norm(x, weight, eps)
    # A CPU's kernel would sum the gradients of the scale and the bias in bf16. A GPU's takes one type for all three.
    dtype = torch.float32 if x.is_cpu else weight.dtype
    return F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps).to(x.dtype)


def normalise_then_gate(
    kernels: Kernels,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    activation: GateActivation,
) -> Tensor:
    if bias is None:
        return kernels.norm_then_gate(x, gate, weight, eps, activation)
    factor = torch.sigmoid(gate) if activation == "sigmoid" else F.silu(gate)
    return normalise(kernels, x, weight, bias, eps) * factor


class Norm(nn.Module):
    """A norm of the residual stream."""

    def __init__(
        self, kernels: Kernels, config: TransformerConfig, hidden_size: int, eps: float, fp32: bool, bias: bool
    ) -> None:
        super().__init__()
        self.kernels, self.eps = kernels, eps
        dtype = torch.float32 if fp32 else config.params_dtype
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(hidden_size, dtype=dtype)) if bias else None
        # Under sequence parallelism each rank sees its own tokens, and Megatron sums the gradients so marked.
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor, addend: Tensor | None = None, with_sum: bool = False) -> Any:
        if with_sum:
            assert self.bias is None, "Only an RMSNorm is fused with the residual sum."
            return self.kernels.add_rms_norm(x, addend, self.weight, self.eps)
        return normalise(self.kernels, x, self.weight, self.bias, self.eps)
