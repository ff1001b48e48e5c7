"""Norms and gates. Autograd would keep every intermediate of these; the gradients here need only the inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.cache_blocks import blocks, spread_width
from primus_hybrid.kernels.reference import L2_NORM_EPS, widen

_aten = torch.ops.aten


def silu(x: Tensor, out: Tensor) -> Tensor:
    return _aten.silu.out(x, out=out)


def silu_gradient(d_out: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """`d_out` times the slope of SiLU at x."""
    return _aten.silu_backward.grad_input(d_out, x, grad_input=out)


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """Those of x without its gaps. A gradient that is written with them needs no copy when x's views are undone."""
    return torch.empty_like(x).stride()


def _empty(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _squared_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()


class _L2Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float) -> Tensor:
        factor = _squared_length(x).add_(L2_NORM_EPS).rsqrt_().mul_(length)
        out = torch.mul(x, factor, out=_empty(x))
        ctx.save_for_backward(out, factor)
        ctx.length, ctx.strides = length, dense_strides(x)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        out, factor = ctx.saved_tensors
        d_x = torch.mul(out, d_out, out=out.new_empty_strided(out.shape, ctx.strides))
        along = d_x.sum(-1, keepdim=True)
        return torch.addcmul(d_out, out, along, value=-(ctx.length**-2), out=d_x).mul_(factor), None


def l2_normalise(x: Tensor, length: float) -> Tensor:
    """x scaled to `length` along its last dimension, and contiguous."""
    return _L2Norm.apply(x, length)


class ChunkedRMSNorm(torch.autograd.Function):
    """Normalises the last dimension of x. weight is [D], or [groups, D] for x [..., groups, D]."""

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
        width, scale = x.shape[-1], weight.to(factor.dtype)
        groups = weight.numel() // width
        d_out = widen(d_out)
        product = torch.mul(d_out, x, out=factor.new_empty(x.shape))
        # As matrix products, the two weighted sums take one pass each.
        by_group = product.view(-1, groups, width).transpose(0, 1)
        d_weight = torch.stack(list(map(torch.mv, by_group.mT, factor.reshape(-1, groups).T)))
        along = torch.stack(list(map(torch.mv, by_group, scale.view(groups, width))), -1)
        along = along.view(factor.shape).mul_(factor.square())
        d_x = torch.mul(d_out, scale, out=product).addcmul_(x, along, value=-1 / width).mul_(factor)
        return d_x, d_weight.view(weight.shape), None


class ChunkedSwiGLU(torch.autograd.Function):
    """`silu(gate) * up` for x = [gate, up]. Both halves of the gradient are written straight into one tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gates, ups = x.flatten(0, -2).chunk(2, dim=-1)
        out = _empty(gates)
        for gate, up, result in blocks(gates, ups, out):
            silu(gate, result).mul_(up)
        return out.view(*x.shape[:-1], out.shape[-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        tokens = x.flatten(0, -2)
        d_x = x.new_empty(len(tokens), spread_width(x, x.shape[-1]))[:, : x.shape[-1]]
        for d_product, gate, up, d_gate, d_up in blocks(d_out.flatten(0, -2), *tokens.chunk(2, -1), *d_x.chunk(2, -1)):
            # SiLU's slope is `silu + sigmoid (1 - silu)`, so one exponential serves both halves.
            opening = torch.sigmoid(gate, out=d_gate)
            torch.mul(gate, opening, out=d_up).mul_(d_product)
            torch.lerp(d_up, d_product, opening, out=d_gate).mul_(up)
        return d_x.view(x.shape)
