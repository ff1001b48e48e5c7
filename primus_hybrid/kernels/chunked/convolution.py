"""The short causal convolution, over documents that lie end to end with zeros between them, channels last."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_weight

from primus_hybrid.kernels.chunked.pointwise import silu, silu_gradient
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.reference import widen

LENGTH_STEP = 32
"""oneDNN builds a kernel for each length that it meets, so the number of documents must seldom change the length."""


def _in_one_pass(x: Tensor) -> bool:
    """Whether torch's depthwise convolution is oneDNN's. Its others go channel by channel, or may round to TF32."""
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _as_image(x: Tensor) -> Tensor:
    """[T, C] as the view [1, C, T, 1]. With the tokens along the width, the weight's gradient is 8 times slower."""
    return x[None, :, None].permute(0, 3, 1, 2)


def _correlate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`out[t] = bias + sum_i weight[:, i] x[t + i]` for x [T, C] and weight [C, width]."""
    if _in_one_pass(x):
        return F.conv2d(_as_image(x), weight[:, None, :, None], bias, groups=len(weight))[0, :, :, 0].T
    taps, length = weight.T.contiguous(), len(x) - weight.shape[1] + 1
    out = x[:length] * taps[0]
    for shift in range(1, len(taps)):
        out.addcmul_(x[shift : shift + length], taps[shift])
    return out if bias is None else out.add_(bias)


def _weight_gradient(x: Tensor, weight: Tensor, d_out: Tensor) -> Tensor:
    """Of `_correlate`."""
    channels, width = weight.shape
    if _in_one_pass(x):
        shape = channels, 1, width, 1
        return conv2d_weight(_as_image(x), shape, _as_image(d_out), groups=channels).view(weight.shape)
    return torch.stack([torch.linalg.vecdot(x[shift:][: len(d_out)], d_out, dim=0) for shift in range(width)], dim=1)


class _Spacing:
    """Each document is followed by `gap` rows that are no token, and the last by more."""

    def __init__(self, documents: Documents, gap: int) -> None:
        self.lengths, self.gap = documents.host_offsets.diff().tolist(), gap
        self.sizes = [size for length in self.lengths for size in (length, gap)]
        self.sizes[-1] += -sum(self.sizes) % LENGTH_STEP

    def documents(self, dense: Tensor, *spaced: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each document's rows of a tensor [B, S, C] without gaps, and of tensors [T, C] with them."""
        return zip(dense.flatten(0, 1).split(self.lengths), *(x.split(self.sizes)[::2] for x in spaced), strict=True)

    def with_zero_gaps(self, like: Tensor, before: int, after: int) -> Tensor:
        """[before + T + after, C], in which only the tokens remain to be written."""
        spaced = like.new_empty(before + sum(self.sizes) + after, like.shape[-1])
        for gap in spaced.split([before, *self.sizes[:-1], self.sizes[-1] + after])[::2]:
            gap.zero_()
        return spaced


class CausalConv(torch.autograd.Function):
    """With `width - 1` zeros between the documents, no tap needs a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        wide, gap = widen(x), weight.shape[1] - 1
        weight, bias = weight.to(wide.dtype), None if bias is None else bias.to(wide.dtype)
        spacing = ctx.spacing = _Spacing(documents, gap)
        spaced = spacing.with_zero_gaps(wide, before=gap, after=0)
        for tokens, place in spacing.documents(wide, spaced[gap:]):
            place.copy_(tokens)
        total, out = _correlate(spaced, weight, bias), wide.new_empty(x.shape)
        for result, sums in spacing.documents(out, total):
            silu(sums, result)
        ctx.save_for_backward(spaced, total, weight)
        return out.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (spaced, total, weight), spacing = ctx.saved_tensors, ctx.spacing
        d_padded = spacing.with_zero_gaps(total, before=0, after=spacing.gap)
        d_total = d_padded[: len(total)]
        for d_tokens, sums, d_sums in spacing.documents(widen(d_out), total, d_total):
            silu_gradient(d_tokens, sums, d_sums)
        d_spaced = _correlate(d_padded, weight.flip(1), None)
        d_x = torch.cat(d_spaced.split(spacing.sizes)[::2]).view(d_out.shape)
        d_bias = d_total.sum(0) if ctx.needs_input_grad[2] else None
        return d_x, _weight_gradient(spaced, weight, d_total), d_bias, None
