"""The passes that carry a state from chunk to chunk, with their gradients.

Operands are [N, M, ...] for N chunks of C tokens and M independent heads:

- `q_scores`, `k_scores` [N, M, C, C]: each token's q or k against the keys before it, decay included
- `q_read`, `k_read` [N, M, C, K]: q and k decayed from the chunk's start, which read the incoming state
- `k_write` [N, M, C, K]: k decayed to the chunk's end, which writes the outgoing state
- `total` [N, M, K or 1, 1]: the decay across the chunk
- `v` [N, M, C, V] and `state` [M, K, V]
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right` over [N, M] batches, with no temporary."""
    total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
    return total


class DeltaScan(torch.autograd.Function):
    """The delta rule; returns the outputs [N, M, C, V] and the final state. beta is [N, M, C, 1].

    A chunk writes the values U that solve `(I + beta k_scores) U = beta (v - k_read state)`. Only the strict lower
    triangle of `k_scores` is read.
    """

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        q_scores, k_scores, q_read, k_read, k_write, total, v, beta, state = operands
        identity = torch.eye(v.shape[-2], dtype=v.dtype, device=v.device)
        inverse = torch.linalg.solve_triangular(beta * k_scores, identity, upper=False, unitriangular=True)
        solver = inverse * beta.mT
        errors, written = v.clone(), torch.empty_like(v)
        states = state.new_empty(len(v) + 1, *state.shape)
        states[0] = state
        chunks = zip(k_read, k_write.mT, total, solver, errors, written, states[:-1], states[1:], strict=True)
        for read, write, decay, solve, error, values, incoming, outgoing in chunks:
            torch.bmm(solve, error.baddbmm_(read, incoming, alpha=-1), out=values)
            torch.mul(incoming, decay, out=outgoing).baddbmm_(write, values)
        ctx.save_for_backward(*operands[:6], beta, inverse, errors, written, states[:-1])
        return _add_product(q_read @ states[:-1], q_scores, written), states[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor, ...]:
        q_scores, k_scores, q_read, k_read, k_write, total, beta, inverse, errors, written, states = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_written = q_scores.mT @ d_out
        d_states = states.new_empty(len(states) + 1, *d_final.shape)
        torch.matmul(q_read.mT, d_out, out=d_states[:-1])
        d_states[-1] = d_final
        d_target = torch.empty_like(written)  # Of the right-hand side, `beta * errors`.
        minus_beta = -beta
        minus_d_v = torch.empty_like(written)
        for n in reversed(range(len(states))):
            torch.bmm(inverse[n].mT, d_written[n].baddbmm_(k_write[n], d_states[n + 1]), out=d_target[n])
            torch.mul(d_target[n], minus_beta[n], out=minus_d_v[n])
            d_states[n].addcmul_(total[n], d_states[n + 1]).baddbmm_(k_read[n].mT, minus_d_v[n])
        minus_d_system = (d_target @ written.mT).tril_(-1)
        d_beta = torch.linalg.vecdot(d_target, errors) - torch.linalg.vecdot(minus_d_system, k_scores)
        return (
            d_out @ written.mT,
            minus_d_system.mul_(minus_beta),
            d_out @ states.mT,
            minus_d_v @ states.mT,
            written @ d_states[1:].mT,
            (states * d_states[1:]).sum_to_size(total.shape),
            minus_d_v.neg_(),
            d_beta[..., None],
            d_states[0].clone(),
        )


class LinearScan(torch.autograd.Function):
    """A state that decays and adds `k^T v`; returns the outputs [N, M, C, V] and the final state."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        q_scores, q_read, k_write, total, v, state = operands
        states = state.new_empty(len(v) + 1, *state.shape)
        states[0] = state
        torch.matmul(k_write.mT, v, out=states[1:])
        for decay, incoming, outgoing in zip(total, states[:-1], states[1:], strict=True):
            outgoing.addcmul_(decay, incoming)
        ctx.save_for_backward(*operands[:5], states[:-1])
        return _add_product(q_read @ states[:-1], q_scores, v), states[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor, ...]:
        q_scores, q_read, k_write, total, v, states = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_states = states.new_empty(len(states) + 1, *d_final.shape)
        torch.matmul(q_read.mT, d_out, out=d_states[:-1])
        d_states[-1] = d_final
        for n in reversed(range(len(states))):
            d_states[n].addcmul_(total[n], d_states[n + 1])
        return (
            d_out @ v.mT,
            d_out @ states.mT,
            v @ d_states[1:].mT,
            (states * d_states[1:]).sum_to_size(total.shape),
            _add_product(k_write @ d_states[1:], q_scores.mT, d_out),
            d_states[0].clone(),
        )
