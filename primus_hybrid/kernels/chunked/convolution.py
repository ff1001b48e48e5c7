"""The short causal convolution, as a few shifted multiply-adds that leave channels last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.chunked.pointwise import silu_gradient_
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.reference import widen


def _spread(x: Tensor, slots: Tensor, length: int) -> Tensor:
    """The tokens of x [B, S, C] at rows `slots` of `length` rows of zeros."""
    tokens = widen(x).flatten(0, 1)
    return tokens.new_zeros(length, x.shape[-1]).index_copy_(0, slots, tokens)


def _correlate(x: Tensor, taps: Tensor) -> Tensor:
    """`out[t] = sum_i taps[i] x[t + i]` for x [T, C] and taps [width, C]."""
    length = len(x) - len(taps) + 1
    out = x[:length] * taps[0]
    for shift in range(1, len(taps)):
        out.addcmul_(x[shift : shift + length], taps[shift])
    return out


class CausalConv(torch.autograd.Function):
    """Documents are laid end to end with `width - 1` zeros between them, so that no tap needs a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        taps = widen(weight).T.contiguous()
        gap = len(taps) - 1
        document = (documents.positions == 0).flatten().cumsum(0) - 1
        slots = torch.arange(len(document), device=x.device) + gap * document
        spread = _spread(x, slots + gap, len(slots) + gap * (len(documents.host_offsets) - 1))
        total = _correlate(spread, taps)
        if bias is not None:
            total += bias
        ctx.save_for_backward(spread, total, taps, slots)
        return F.silu(total.index_select(0, slots), inplace=True).view(x.shape).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        spread, total, taps, slots = ctx.saved_tensors
        d_spread = _spread(d_out, slots, len(spread))
        d_total = silu_gradient_(d_spread[: len(total)], total)
        d_x = _correlate(d_spread, taps.flip(0)).index_select(0, slots).view(d_out.shape)
        d_taps = [(spread[shift : shift + len(total)] * d_total).sum(0) for shift in range(len(taps))]
        return d_x, torch.stack(d_taps, dim=1), d_total.sum(0) if ctx.needs_input_grad[2] else None, None
