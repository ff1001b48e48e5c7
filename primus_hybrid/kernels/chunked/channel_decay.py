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

from primus_hybrid.kernels.chunked.pointwise import dense_strides

CPU_SEGMENT_ELEMENTS = 2**18
"""A CPU works through long inputs in segments of about this many values, which stay in its cache."""


def _halves(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """The earlier and the later `size` rows of every span of contiguous x [..., D], each [spans, size, D]."""
    return x.view(-1, 2, size, x.shape[-1]).unbind(1)


def _blocks(scores: Tensor, half: int) -> Tensor:
    """Where later halves read earlier halves in scores [..., C, 2, C], as a view [chunks, spans, 2 half, half]."""
    spans = scores.shape[-1] // (2 * half)
    grid = scores.view(-1, spans, 2, 2 * half, spans, 2, half)[:, :, 1, :, :, 0]
    return grid.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)


def _segments(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same chunks of each tensor. The first has a value for each token, head and channel."""
    first = tensors[0]
    chunks = math.ceil(CPU_SEGMENT_ELEMENTS / first[0].numel()) if first.is_cpu else len(first)
    return zip(*(x.split(chunks) for x in tensors), strict=True)


class _Spans:
    """Tokens decayed to the edges of their span, as the spans double from one token to the chunk."""

    def __init__(self, q: Tensor, k: Tensor, decay: Tensor, readers: Tensor, writers: Tensor) -> None:
        self.readers = readers
        """q and k, interleaved, decayed from the span's start."""
        torch.mul(q, decay, out=readers[..., 0, :])
        torch.mul(k, decay, out=readers[..., 1, :])
        self.writers = writers.copy_(k)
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


def _empty_operands(decay: Tensor) -> tuple[Tensor, Tensor]:
    return decay.new_empty(*decay.shape[:-1], 2, decay.shape[-1]), decay.new_empty(decay.shape)


def _fill_operands(
    decay: Tensor, q: Tensor, k: Tensor, readers: Tensor, writers: Tensor, scores: Tensor, total: Tensor
) -> None:
    spans = _Spans(q, k, decay, readers, writers)
    for half, later_readers, earlier_writers, _, _ in spans.levels():
        blocks = _blocks(scores, half)
        # MKL is several times slower on a small right factor that is transposed.
        columns = earlier_writers.mT.contiguous() if half > 2 else earlier_writers.mT
        blocks.copy_(torch.bmm(later_readers, columns).view(blocks.shape))
    scores[..., 0, :].diagonal(dim1=-2, dim2=-1).copy_(torch.linalg.vecdot(q, k))
    total.copy_(spans.totals.view(total.shape))


def _fill_gradients(decay: Tensor, q: Tensor, k: Tensor, continues: Tensor, *gradients: Tensor) -> None:
    d_chunk_readers, d_chunk_writers, d_scores, d_total, d_q, d_k, d_log_decay = gradients
    spans = _Spans(q, k, decay, *_empty_operands(decay))
    levels = [
        (half, readers.clone(), writers.clone(), earlier, later)
        for half, readers, writers, earlier, later in spans.levels()
    ]
    # The last writer is not decayed at all. It stays out of the decay's gradient, where it would only cancel.
    d_end = spans.writers.mul_(d_chunk_writers)[..., :-1, :].sum(-2)
    d_end += (spans.totals.view_as(d_total) * d_total)[..., 0]

    d_readers, d_writers = spans.readers.copy_(d_chunk_readers), spans.writers.copy_(d_chunk_writers)
    d_writers[..., -1, :] = 0
    for half, readers, writers, earlier, later in reversed(levels):
        d_blocks = _blocks(d_scores, half).reshape(-1, 2 * half, half)
        d_later, d_earlier = _halves(d_readers, 2 * half)[1], _halves(d_writers, half)[0]
        if half > 1:
            torch.addcmul(torch.bmm(d_blocks, writers), d_later, earlier, out=d_later)
            torch.addcmul(torch.bmm(d_blocks.mT, readers), d_earlier, later, out=d_earlier)
        else:  # Products of single tokens, on which a BLAS call is slow.
            d_later.mul_(earlier).addcmul_(d_blocks, writers)
            d_earlier.mul_(later).addcmul_(d_blocks[:, :1], readers[:, :1]).addcmul_(d_blocks[:, 1:], readers[:, 1:])
    d_q_read, d_k_read = d_readers.mul_(decay[..., None, :]).unbind(-2)

    # The running sum of the log-decay multiplies readers and divides writers. Summing its gradient only within a
    # document, and only where something survives the decay, keeps rounding residue out of gradients that are 0.
    d_running = (d_k_read - d_writers).mul_(k).addcmul_(d_q_read, q)
    d_running[..., -1, :] += d_end
    document = (~continues).cumsum(-2)
    from_here_on = (document == document.mT).triu().to(decay.dtype)
    torch.mul(from_here_on @ d_running, torch.sign(decay, out=d_running), out=d_log_decay)

    d_writers[..., -1, :] = d_chunk_writers[..., -1, :]
    d_own = d_scores[..., 0, :].diagonal(dim1=-2, dim2=-1)[..., None]
    torch.addcmul(d_q_read, d_own, k, out=d_q)
    torch.addcmul(d_writers.add_(d_k_read), d_own, q, out=d_k)


class ChannelDecay(torch.autograd.Function):
    """The readers, writers, scores and total decay for `Scan`, each head with its own.

    q and k [N, B, key heads, 1, C, K]; log_decay [N, B, key heads, heads a key head, C, K]; continues
    [N, B, 1, 1, C, 1] is false at a document's first token. C is a power of two.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, log_decay: Tensor, continues: Tensor) -> tuple[Tensor, ...]:
        *heads, chunk, width = log_decay.shape
        decay = torch.mul(log_decay, math.log2(math.e), out=log_decay.new_empty(log_decay.shape))
        decay.exp2_().mul_(continues.to(decay.dtype))
        operands = *_empty_operands(decay), decay.new_zeros(*heads, chunk, 2, chunk), decay.new_empty(*heads, width, 1)
        for segment in _segments(decay, q, k, *operands):
            _fill_operands(*segment)
        ctx.save_for_backward(decay, q, k, continues)
        ctx.strides = dense_strides(log_decay)
        return operands

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        decay, q, k, continues = ctx.saved_tensors
        d_q, d_k = torch.empty_like(decay), torch.empty_like(decay)
        d_log_decay = decay.new_empty_strided(decay.shape, ctx.strides)
        for segment in _segments(decay, q, k, continues, *(x.contiguous() for x in gradients), d_q, d_k, d_log_decay):
            _fill_gradients(*segment)
        return d_q.sum_to_size(q.shape), d_k.sum_to_size(k.shape), d_log_decay, None
