"""The KL divergence from a teacher's next-token distribution to a student's, a slice of tokens at a time.

As in the fused cross-entropy, a slice's logits become their own gradient and are multiplied out at once. It is plain
PyTorch on every back end.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from primus_hybrid.kernels.cross_entropy import gradients_to_fill, scaled_gradients
from primus_hybrid.kernels.main_grad import accumulate_gemm
from primus_hybrid.kernels.reference import widen

ABSENT = -1e30
"""The logit of padding. Differences between such logits stay finite, so that a probability of 0 cancels them."""


class Projection(NamedTuple):
    """Logits are `hidden` [T, width] times this rank's rows of the head, `weight` [columns, width]."""

    hidden: Tensor
    weight: Tensor
    vocab_size: int
    """Of all ranks together. Later columns are padding."""


def slice_tokens(columns: int, on_cpu: bool) -> int:
    """Fewer than the cross-entropy takes on a GPU, because three fp32 copies of a slice are alive."""
    return max(128, 2**22 // columns) if on_cpu else max(512, 2**27 // columns // 256 * 256)


def _log_softmax(side: Projection, tokens: slice, first: int) -> tuple[Tensor, Tensor]:
    """Over this rank's columns [n, columns], and the logarithm of its sum of exponentials [n]."""
    logits = widen(side.hidden[tokens] @ side.weight.T)
    logits[:, max(side.vocab_size - first, 0) :] = ABSENT
    before = logits[:, 0].clone()
    torch.log_softmax(logits, -1, out=logits)
    return logits, before - logits[:, 0]


def _over_ranks(own: Tensor, group: ProcessGroup) -> tuple[Tensor, ...]:
    """From each rank's figures of its own softmax to the whole KL and loss, and this rank's shares of p and q."""
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    teacher_sums, student_sums, divergences, losses, has_label = torch.stack(everyone, dim=1)
    log_p, log_q = teacher_sums.log_softmax(0), student_sums.log_softmax(0)
    divergence = (log_p.exp() * (divergences + log_p - log_q)).sum(0)
    return divergence, ((losses - log_q) * has_label).sum(0), log_p[group.rank()].exp(), log_q[group.rank()].exp()


class _LinearDivergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        vocab_size: int,
        teacher: Projection,
        labels: Tensor,
        token_weights: Tensor,
        ce_weight: float,
        group: ProcessGroup | None,
        unscaled: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        student, columns = Projection(hidden, weight, vocab_size), len(weight)
        first = 0 if group is None else group.rank() * columns
        own = (labels >= first) & (labels < first + columns)
        label_columns = ((labels - first) * own)[:, None]
        divergences = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
        losses = torch.empty_like(divergences)
        d_hidden, d_weight = gradients_to_fill(ctx, hidden, weight, unscaled)
        size = slice_tokens(columns, hidden.is_cpu)
        for start in range(0, len(hidden), size):
            tokens = slice(start, start + size)
            (log_p, teacher_sum), (log_q, student_sum) = (_log_softmax(it, tokens, first) for it in (teacher, student))
            loss, ratios = -log_q.gather(1, label_columns[tokens])[:, 0], log_p - log_q
            p = log_p.exp_()
            divergence = ratios.mul_(p).sum(-1)
            on_p = on_q = token_weights[tokens].to(p.dtype)
            on_label = -ce_weight * on_q * own[tokens]
            if group is not None:
                figures = torch.stack([teacher_sum, student_sum, divergence, loss, own[tokens].to(loss.dtype)])
                divergence, loss, share_of_p, share_of_q = _over_ranks(figures, group)
                on_p, on_q = on_p * share_of_p, on_q * share_of_q
            divergences[tokens], losses[tokens] = divergence, loss
            d_logits = log_q.exp_().mul_(on_q[:, None]).addcmul_(p, on_p[:, None], value=ce_weight - 1)
            del log_p, log_q, p, ratios
            d_logits = d_logits.scatter_add_(1, label_columns[tokens], on_label[:, None]).to(hidden.dtype)
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[tokens])
            if d_weight is not None:
                accumulate_gemm(d_weight, d_logits.T, hidden[tokens])
            del d_logits
        ctx.save_for_backward(d_hidden, None if ctx.added else d_weight)
        ctx.mark_non_differentiable(divergences, losses)
        return (divergences.lerp(losses, ce_weight) * token_weights).sum(), divergences, losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return scaled_gradients(ctx, d_total)


def linear_divergence(
    student: Projection,
    teacher: Projection,
    labels: Tensor,
    token_weights: Tensor,
    ce_weight: float = 0,
    group: ProcessGroup | None = None,
    unscaled: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of (1 - ce_weight) KL(teacher || student) + ce_weight cross-entropy, then both by token [T].

    The two heads have the same number of rows on each rank of `group`, and the teacher has no id that the student
    lacks. The hidden state's gradient is this rank's share. `unscaled` promises that nothing multiplies the sum.
    """
    hidden, weight, vocab_size = student
    if len(teacher.weight) != len(weight) or teacher.vocab_size > vocab_size:
        raise ValueError("The teacher's head must be padded or cut to the student's.")
    if not torch.is_grad_enabled():  # A Function cannot see this for itself.
        hidden, weight = hidden.detach(), weight.detach()
    settings = ce_weight, group, unscaled
    return _LinearDivergence.apply(hidden, weight, vocab_size, teacher, labels, token_weights, *settings)
