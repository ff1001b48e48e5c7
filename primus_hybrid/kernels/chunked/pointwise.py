"""Norms and gates. Autograd would keep every intermediate of these; the gradients here need only the inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.reference import L2_NORM_EPS, widen


def silu_gradient_(d_out: Tensor, x: Tensor) -> Tensor:
    """Multiplies `d_out` in place by the slope of SiLU at x."""
    return torch.ops.aten.silu_backward.grad_input(d_out, x, grad_input=d_out)


def _squared_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()


class _L2Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float) -> Tensor:
        factor = _squared_length(x).add_(L2_NORM_EPS).rsqrt_().mul_(length)
        out = x * factor
        ctx.save_for_backward(out, factor)
        ctx.length = length
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        out, factor = ctx.saved_tensors
        along = torch.linalg.vecdot(out, d_out)[..., None]
        return torch.addcmul(d_out, out, along, value=-(ctx.length**-2)).mul_(factor), None


def l2_normalise(x: Tensor, length: float) -> Tensor:
    """x scaled to `length` along its last dimension."""
    return _L2Norm.apply(x, length)


class RMSNorm(torch.autograd.Function):
    """Normalises the last dimension of x; weight broadcasts against x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = widen(x)
        factor = _squared_length(wide).div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (wide * factor).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, factor = ctx.saved_tensors
        scaled = d_out * factor
        product = scaled * x
        d_weight = product.sum_to_size(weight.shape).to(weight.dtype, copy=True)
        along = product.mul_(weight).sum(-1, keepdim=True).mul_(factor.square())
        return scaled.mul_(weight).addcmul_(x, along, value=-1 / x.shape[-1]).to(x.dtype), d_weight, None


class SwiGLU(torch.autograd.Function):
    """`silu(gate) * up` for x = [gate, up]. Both halves of the gradient are written straight into one tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate, up = x.chunk(2, dim=-1)
        d_x = torch.empty_like(x)
        d_gate, d_up = d_x.chunk(2, dim=-1)
        silu_gradient_(torch.mul(d_out, up, out=d_gate), gate)
        torch.ops.aten.silu.out(gate, out=d_up).mul_(d_out)
        return d_x
