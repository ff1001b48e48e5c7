"""The output projection and its loss, a slice of tokens at a time.

Each slice's logits become their own gradient in place and are multiplied out at once. That makes three matrix
products, as for the plain loss, and the backward pass only scales what the forward pass left.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from primus_hybrid.kernels.cache_blocks import blocks, spread_width
from primus_hybrid.kernels.main_grad import accumulate_gemm, main_grad_of
from primus_hybrid.kernels.reference import widen


class Softmax(Protocol):
    """The softmax of this rank's logits [n, columns], of which the first `real` are not padding."""

    log_sum: Tensor
    """[n] in fp32: the logarithm of this rank's sum of exponentials."""

    def gradient(self, log_sum: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """`weights * (probabilities - one_hot(labels))`, given all ranks' `log_sum`. May reuse the logits' memory.

        Labels count from this rank's first column; one outside the real columns belongs to another rank.
        """


Targets = tuple[Tensor, Tensor]
"""The labels and weights that `gradient` will be given with the softmax's own `log_sum`, where that is certain."""
SoftmaxFactory = Callable[[Tensor, int, Targets | None], Softmax]


class TorchSoftmax:
    def __init__(self, logits: Tensor, real: int, targets: Targets | None) -> None:
        self.dtype, self.real, self.weighted = logits.dtype, real, targets is not None
        self.probabilities = logits = widen(logits)
        """Already times the tokens' weights, if the targets are known."""
        logits[:, real:] = torch.finfo(logits.dtype).min  # Finite, because a share may be all padding.
        peaks, largest = logits.new_empty(2, len(logits))
        weights = targets[1] if targets else torch.ones_like(peaks)
        for rows, peak, probability, weight in blocks(logits, peaks, largest, weights[:, None]):
            torch.amax(rows, -1, out=peak)
            torch.amax(torch.softmax(rows, -1, out=rows), -1, out=probability)
            if targets:
                rows.mul_(weight)
        # The largest probability is exp(peak) over the sum, and is never small enough to lose digits.
        self.log_sum = peaks - largest.log_()

    def gradient(self, log_sum: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        gradient = self.probabilities
        if not self.weighted:
            gradient.mul_(((self.log_sum - log_sum).exp_() * weights)[:, None])
        own = (labels >= 0) & (labels < self.real)
        gradient.scatter_add_(1, (labels * own)[:, None], (-weights * own)[:, None].to(gradient.dtype))
        return gradient.to(self.dtype)


def slice_tokens(columns: int, on_cpu: bool) -> int:
    """Tokens a slice: few enough for a CPU's cache, and on a GPU enough to hide each pass over the weight gradient."""
    return max(128, 2**22 // columns) if on_cpu else max(1024, 2**29 // columns // 256 * 256)


def _over_ranks(log_sum: Tensor, label_logit: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    mine = torch.stack([log_sum, label_logit])
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group=group)
    log_sums, label_logits = torch.stack(everyone, dim=1)
    return log_sums.logsumexp(0), label_logits.sum(0)


def gradients_to_fill(ctx: Any, hidden: Tensor, weight: Tensor, unscaled: bool) -> tuple[Tensor | None, Tensor | None]:
    """Where a forward pass puts the gradients of its first two inputs, if they need any. It adds to the second."""
    d_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
    ctx.main_grad, ctx.dtype = main_grad_of(weight), hidden.dtype
    d_weight = ctx.main_grad if unscaled else None
    ctx.added = d_weight is not None
    if ctx.needs_input_grad[1] and not ctx.added:
        d_weight = weight.new_zeros(weight.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
    return d_hidden, d_weight


def scaled_gradients(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
    """The backward pass of a function that has filled and saved those gradients."""
    (d_hidden, d_weight), others = ctx.saved_tensors, [None] * (len(ctx.needs_input_grad) - 2)
    if ctx.added:
        torch._assert_async(d_total == 1, "The loss was scaled after its gradient had been added to main_grad.")
        return d_hidden, None, *others
    # One dimension keeps the factor in fp32; a GPU would round a factor with none to the gradient's type.
    factor = d_total.reshape(1)
    if ctx.main_grad is not None:
        ctx.main_grad.addcmul_(d_weight, factor)
        d_weight = None
    d_hidden, d_weight = (
        None if x is None else torch.mul(x, factor, out=torch.empty_like(x, dtype=ctx.dtype))
        for x in (d_hidden, d_weight)
    )
    return d_hidden, d_weight, *others


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        vocab_size: int,
        group: ProcessGroup | None,
        make_softmax: SoftmaxFactory,
        z_loss: float,
        unscaled: bool,
    ) -> tuple[Tensor, Tensor]:
        columns = len(weight)
        first = 0 if group is None else group.rank() * columns
        real = min(max(vocab_size - first, 0), columns)
        labels = labels - first
        own = (labels >= 0) & (labels < real)
        label_columns = (labels * own)[:, None]
        wide = torch.promote_types(hidden.dtype, torch.float32)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        penalties = torch.zeros_like(losses) if z_loss else None
        d_hidden, d_weight = gradients_to_fill(ctx, hidden, weight, unscaled)
        alone = group is None or group.size() == 1
        size = slice_tokens(columns, hidden.is_cpu)
        # To the softmax, any further columns are more padding.
        buffer = hidden.new_empty(min(size, len(hidden)), spread_width(hidden, columns))
        for start in range(0, len(hidden), size):
            tokens = slice(start, start + size)
            logits = buffer[: len(hidden) - start]
            torch.mm(hidden[tokens], weight.T, out=logits[:, :columns])
            label_logit = logits.gather(1, label_columns[tokens])[:, 0].to(wide) * own[tokens]
            softmax = make_softmax(
                logits, real, (labels[tokens], token_weights[tokens]) if alone and not z_loss else None
            )
            log_sum = softmax.log_sum
            if group is not None and not alone:
                log_sum, label_logit = _over_ranks(log_sum, label_logit, group)
            torch.sub(log_sum, label_logit, out=losses[tokens])
            if penalties is not None:
                penalties[tokens] = z_loss * log_sum.square()
            if d_hidden is None and d_weight is None:
                continue
            if z_loss:
                # The z-loss scales the probabilities alone, so the label's column gets its share of that back.
                more = 2 * z_loss * log_sum * token_weights[tokens]
                d_logits = softmax.gradient(log_sum, labels[tokens], token_weights[tokens] + more)
                d_logits.scatter_add_(1, label_columns[tokens], (more * own[tokens])[:, None].to(d_logits.dtype))
            else:
                d_logits = softmax.gradient(log_sum, labels[tokens], token_weights[tokens])
            d_logits = d_logits[:, :columns]
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[tokens])
            if d_weight is not None:
                accumulate_gemm(d_weight, d_logits.T, hidden[tokens])
        ctx.save_for_backward(d_hidden, None if ctx.added else d_weight)
        ctx.mark_non_differentiable(losses)
        return ((losses if penalties is None else losses + penalties) * token_weights).sum(), losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return scaled_gradients(ctx, d_total)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    token_weights: Tensor,
    vocab_size: int,
    group: ProcessGroup | None,
    make_softmax: SoftmaxFactory,
    z_loss: float = 0,
    unscaled: bool = False,
) -> tuple[Tensor, Tensor]:
    """`Kernels.linear_cross_entropy`, with the pass over each slice of logits supplied by the back end."""
    if not torch.is_grad_enabled():  # A Function cannot see this for itself.
        hidden, weight = hidden.detach(), weight.detach()
    settings = vocab_size, group, make_softmax, z_loss, unscaled
    return _LinearCrossEntropy.apply(hidden, weight, labels, token_weights, *settings)
