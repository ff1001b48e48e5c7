"""The loss's work on a slice of logits: one pass reads them, and one overwrites them with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from primus_hybrid.kernels.gpu.tiles import TILE_ELEMENTS


@triton.jit
def log_sum_kernel(
    logits: tl.tensor, log_sums: tl.tensor, columns: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # A finite floor, so that a share which is all padding never subtracts infinity from itself.
    peak = tl.full([], -1e30, tl.float32)
    total = tl.full([], 0, tl.float32)
    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)
        values = tl.load(logits + row * columns + column, column < columns, 0).to(tl.float32)
        values = tl.where(column < real, values, float("-inf"))
        higher = tl.maximum(peak, tl.max(values, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher), 0)
        peak = higher
    tl.store(log_sums + row, peak + tl.log(total))


@triton.jit
def logit_gradient_kernel(
    logits: tl.tensor,
    log_sums: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    own = logits + row * columns + column
    probability = tl.exp(tl.load(own, column < columns, 0).to(tl.float32) - tl.load(log_sums + row))
    gradient = (probability - tl.where(column == tl.load(labels + row), 1.0, 0.0)) * tl.load(weights + row)
    tl.store(own, tl.where(column < real, gradient, 0.0), column < columns)


class TritonSoftmax:
    """A `cross_entropy.Softmax` over contiguous logits."""

    def __init__(self, logits: Tensor, real: int) -> None:
        self.logits = logits
        self.sizes = logits.shape[1], real, TILE_ELEMENTS
        self.log_sum = logits.new_empty(len(logits), dtype=torch.float32)
        log_sum_kernel[(len(logits),)](logits, self.log_sum, *self.sizes, num_warps=8)

    def gradient(self, log_sum: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        grid = len(self.logits), triton.cdiv(self.logits.shape[1], TILE_ELEMENTS)
        by_token = (x.contiguous() for x in (log_sum, labels, weights))
        logit_gradient_kernel[grid](self.logits, *by_token, *self.sizes, num_warps=8)
        return self.logits
