"""The short causal convolution, as a few shifted multiply-adds that leave channels last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.kernels.chunked.pointwise import silu_gradient_
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.reference import widen


def _with_gaps(x: Tensor, lengths: list[int], gap: int) -> Tensor:
    """The documents of x [B, S, C] end to end, with `gap` rows of zeros before, between and after them."""
    tokens = widen(x).flatten(0, 1)
    zeros = tokens.new_zeros(gap, x.shape[-1])
    return torch.cat([zeros, *(part for document in tokens.split(lengths) for part in (document, zeros))])


def _without_gaps(x: Tensor, lengths: list[int], gap: int) -> Tensor:
    """The documents of x [T, C], which lie from its first row on with `gap` other rows between them."""
    sizes = [size for length in lengths for size in (length, gap)][:-1]
    return torch.cat(x[: sum(sizes)].split(sizes)[::2])


def _correlate(x: Tensor, taps: Tensor) -> Tensor:
    """`out[t] = sum_i taps[i] x[t + i]` for x [T, C] and taps [width, C]."""
    length = len(x) - len(taps) + 1
    out = x[:length] * taps[0]
    for shift in range(1, len(taps)):
        out.addcmul_(x[shift : shift + length], taps[shift])
    return out


class CausalConv(torch.autograd.Function):
    """With `width - 1` zeros between the documents, no tap needs a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        taps = widen(weight).T.contiguous()
        ctx.layout = documents.host_offsets.diff().tolist(), len(taps) - 1
        spaced = _with_gaps(x, *ctx.layout)
        total = _correlate(spaced, taps)
        if bias is not None:
            total += bias
        ctx.save_for_backward(spaced, total, taps)
        return F.silu(_without_gaps(total, *ctx.layout), inplace=True).view(x.shape).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        spaced, total, taps = ctx.saved_tensors
        d_total = silu_gradient_(_with_gaps(d_out, *ctx.layout)[len(taps) - 1 :], total)
        d_taps = [torch.linalg.vecdot(spaced[shift:][: len(total)], d_total, dim=0) for shift in range(len(taps))]
        d_x = _without_gaps(_correlate(d_total, taps.flip(0)), *ctx.layout).view(d_out.shape)
        return d_x, torch.stack(d_taps, dim=1), d_total.sum(0) if ctx.needs_input_grad[2] else None, None
