"""The products inside a chunk when every key channel has its own decay (KDA).

The score of tokens j < i is `sum_c x[i, c] k[j, c] prod_{j < t <= i} decay[t, c]`. Splitting the product at a token
between j and i turns a block of scores into one matrix product whose factors are all at most 1, so nothing can
overflow and nothing is divided. Halving the chunk again and again gives every pair such a token: at each level the
later half of a span reads the earlier half, and the halves are then merged.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _halves(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """The earlier and the later `size` rows of every span of contiguous x [..., D], each [spans, size, D]."""
    return x.view(-1, 2, size, x.shape[-1]).unbind(1)


def _blocks(scores: Tensor, half: int) -> Tensor:
    """Where later halves read earlier halves in scores [..., C, 2, C], as a view [chunks, spans, 2 half, half]."""
    spans = scores.shape[-1] // (2 * half)
    grid = scores.view(-1, spans, 2, 2 * half, spans, 2, half)[:, :, 1, :, :, 0]
    return grid.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)


class _Spans:
    """Tokens decayed to the edges of their span, as the spans double from one token to the chunk."""

    def __init__(self, q: Tensor, k: Tensor, decay: Tensor) -> None:
        self.readers = decay.new_empty(*decay.shape[:-1], 2, decay.shape[-1])
        """q and k, interleaved, decayed from the span's start."""
        torch.mul(q, decay, out=self.readers[..., 0, :])
        torch.mul(k, decay, out=self.readers[..., 1, :])
        self.writers = k.expand_as(decay).clone(memory_format=torch.contiguous_format)
        """k decayed to the span's end."""
        self.totals = decay
        """The decay across each span."""

    def levels(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """Yields half a span's size, its later readers, earlier writers and both halves' decays; then merges them."""
        half = 1
        while half < self.writers.shape[-2]:
            readers, writers = _halves(self.readers, 2 * half)[1], _halves(self.writers, half)[0]
            earlier, later = _halves(self.totals, 1)
            yield half, readers, writers, earlier, later
            readers.mul_(earlier)
            writers.mul_(later)
            self.totals = earlier * later
            half *= 2


class ChannelDecay(torch.autograd.Function):
    """The operands of `DeltaScan`.

    q and k [N, B, key heads, 1, C, K]; log_decay [N, B, key heads, heads a key head, C, K]; continues
    [N, B, 1, 1, C, 1] is false at a document's first token. C is a power of two.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, log_decay: Tensor, continues: Tensor) -> tuple[Tensor, ...]:
        decay = (log_decay * math.log2(math.e)).exp2_().mul_(continues.to(log_decay.dtype))
        spans = _Spans(q, k, decay)
        scores = decay.new_zeros(*decay.shape[:-1], 2, decay.shape[-2])
        for half, readers, writers, _, _ in spans.levels():
            blocks = _blocks(scores, half)
            blocks.copy_(torch.bmm(readers, writers.mT).view(blocks.shape))
        q_scores, k_scores = scores.unbind(-2)
        q_scores.diagonal(dim1=-2, dim2=-1).copy_(torch.linalg.vecdot(q, k))
        ctx.save_for_backward(q, k, decay, continues)
        total = spans.totals.view(*decay.shape[:-2], -1, 1)
        return q_scores, k_scores, *spans.readers.unbind(-2), spans.writers, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_q_scores, d_k_scores, d_q_readers, d_k_readers, d_writers, d_total = gradients
        q, k, decay, continues = ctx.saved_tensors
        spans = _Spans(q, k, decay)
        levels = [
            (half, readers.clone(), writers.clone(), earlier, later)
            for half, readers, writers, earlier, later in spans.levels()
        ]
        # The last writer is not decayed at all. It stays out of the decay's gradient, where it would only cancel.
        d_last = d_writers[..., -1, :]
        d_end = spans.writers.mul_(d_writers)[..., :-1, :].sum(-2) + (spans.totals.view_as(d_total) * d_total)[..., 0]

        d_scores = torch.stack([d_q_scores, d_k_scores], dim=-2)
        d_readers = torch.stack([d_q_readers, d_k_readers], dim=-2, out=spans.readers)
        d_writers = spans.writers.copy_(d_writers)
        d_writers[..., -1, :] = 0
        for half, readers, writers, earlier, later in reversed(levels):
            d_blocks = _blocks(d_scores, half).reshape(-1, 2 * half, half)
            d_later, d_earlier = _halves(d_readers, 2 * half)[1], _halves(d_writers, half)[0]
            torch.addcmul(torch.bmm(d_blocks, writers), d_later, earlier, out=d_later)
            torch.addcmul(torch.bmm(d_blocks.mT, readers), d_earlier, later, out=d_earlier)
        d_q, d_k = d_readers.mul_(decay[..., None, :]).unbind(-2)

        # The running sum of the log-decay multiplies readers and divides writers. Summing its gradient only within a
        # document, and only where something survives the decay, keeps rounding residue out of gradients that are 0.
        d_running = (d_k - d_writers).mul_(k).addcmul_(d_q, q)
        d_running[..., -1, :] += d_end
        document = (~continues).cumsum(-2)
        from_here_on = (document == document.mT).triu().to(decay.dtype)
        d_log_decay = (from_here_on @ d_running).mul_(decay.sign())

        d_writers[..., -1, :] = d_last
        d_own = d_q_scores.diagonal(dim1=-2, dim2=-1)[..., None]
        d_q = torch.addcmul(d_q, d_own, k)
        d_k = d_writers.add_(d_k).addcmul_(d_own, q)
        return d_q.sum_to_size(q.shape), d_k.sum_to_size(k.shape), d_log_decay, None
