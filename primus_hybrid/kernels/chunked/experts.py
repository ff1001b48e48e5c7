"""One matrix product an expert, written straight into the shared result."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _multiply(x: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    out = x.new_empty(len(x), matrices.shape[-1])
    for tokens, matrix, result in zip(x.split(counts), matrices, out.split(counts), strict=True):
        torch.mm(tokens, matrix, out=result)
    return out


class ChunkedGroupedLinear(torch.autograd.Function):
    """x [N, in] sorted by expert, weight [E, out, in], and each expert's token count."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.counts = counts
        return _multiply(x, weight.mT, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        d_weight = weight.new_empty(weight.shape)
        for d_tokens, tokens, d_matrix in zip(d_out.split(ctx.counts), x.split(ctx.counts), d_weight, strict=True):
            torch.mm(d_tokens.T, tokens, out=d_matrix)  # An expert with no tokens gets zeros.
        return _multiply(d_out, weight, ctx.counts), d_weight, None
