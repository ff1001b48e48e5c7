"""The loss's work on a slice of logits: one pass reads them, and one overwrites them with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from primus_hybrid.kernels.cross_entropy import Targets
from primus_hybrid.kernels.gpu.tiles import TILE_ELEMENTS


@triton.jit
def _write_gradient(
    own: tl.tensor,
    column: tl.tensor,
    log_sum: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
) -> None:
    probability = tl.exp(tl.load(own + column, column < columns, 0).to(tl.float32) - log_sum)
    gradient = (probability - tl.where(column == label, 1.0, 0.0)) * weight
    tl.store(own + column, tl.where(column < real, gradient, 0.0), column < columns)


@triton.jit
def log_sum_kernel(
    logits: tl.tensor,
    log_sums: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Given `labels`, it goes on to the gradient, from the row's end, which is likeliest to be still in the cache."""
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
    log_sum = peak + tl.log(total)
    tl.store(log_sums + row, log_sum)
    if labels is not None:
        label, weight, parts = tl.load(labels + row), tl.load(weights + row), tl.cdiv(columns, WIDTH)
        for part in range(parts):
            column = (parts - 1 - part) * WIDTH + tl.arange(0, WIDTH)
            _write_gradient(logits + row * columns, column, log_sum, label, weight, columns, real)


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
    log_sum, label, weight = tl.load(log_sums + row), tl.load(labels + row), tl.load(weights + row)
    _write_gradient(logits + row * columns, column, log_sum, label, weight, columns, real)


class TritonSoftmax:
    """A `cross_entropy.Softmax` over contiguous logits."""

    def __init__(self, logits: Tensor, real: int, targets: Targets | None) -> None:
        self.logits = logits
        self.sizes = logits.shape[1], real, TILE_ELEMENTS
        self.log_sum = logits.new_empty(len(logits), dtype=torch.float32)
        self._begin(targets)

    def _begin(self, targets: Targets | None) -> None:
        log_sum_kernel[(len(self.logits),)](self.logits, self.log_sum, None, None, *self.sizes, num_warps=8)

    def gradient(self, log_sum: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        grid = len(self.logits), triton.cdiv(self.logits.shape[1], TILE_ELEMENTS)
        by_token = (x.contiguous() for x in (log_sum, labels, weights))
        logit_gradient_kernel[grid](self.logits, *by_token, *self.sizes, num_warps=8)
        return self.logits


class FusedSoftmax(TritonSoftmax):
    """Where the targets are known from the start, one launch does both passes."""

    def _begin(self, targets: Targets | None) -> None:
        self.done = targets is not None
        if targets is None:
            return super()._begin(None)
        # Large programs keep few rows under way, so that a row can stay in the cache between its two passes.
        by_token, sizes = (x.contiguous() for x in targets), (*self.sizes[:2], 4 * TILE_ELEMENTS)
        log_sum_kernel[(len(self.logits),)](self.logits, self.log_sum, *by_token, *sizes, num_warps=16)

    def gradient(self, log_sum: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return self.logits if self.done else super().gradient(log_sum, labels, weights)
