"""KDA's scan with the running sum of its log-decay. Going backward it needs that sum, and not the log-decay."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.compat.fla_kda import KdaScan, Saved
from primus_hybrid.kernels.gpu.decay import running_decay, running_decay_backward


class Kda(torch.autograd.Function):
    """From a log-decay that the caller made."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, scan: KdaScan) -> Tensor:
        inputs = [x.contiguous() for x in (q, k, v, scan.running_sum(log_decay), beta)]
        out, saved = scan.forward(*inputs)
        ctx.save_for_backward(*inputs, *saved)
        ctx.scan = scan
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, *saved = ctx.saved_tensors
        dq, dk, dv, d_g, d_beta = ctx.scan.backward(q, k, v, g, beta, Saved(*saved), d_out.contiguous())
        return dq, dk, dv, ctx.scan.running_sum_backward(d_g), d_beta, None


class GatedKda(torch.autograd.Function):
    """From the arguments of `running_decay`, so that the log-decay is never in memory."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        x: Tensor,
        beta: Tensor,
        rates: Tensor,
        biases: Tensor,
        edges: Tensor,
        bound: float | None,
        scan: KdaScan,
    ) -> Tensor:
        inputs = [it.contiguous() for it in (q, k, v, running_decay(x, rates, biases, edges, bound), beta)]
        out, saved = scan.forward(*inputs)
        ctx.save_for_backward(x, rates, biases, *inputs, *saved)
        ctx.edges, ctx.bound, ctx.scan = edges, bound, scan
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, rates, biases, q, k, v, g, beta, *saved = ctx.saved_tensors
        dq, dk, dv, d_g, d_beta = ctx.scan.backward(q, k, v, g, beta, Saved(*saved), d_out.contiguous())
        d_x, d_rates, d_biases = running_decay_backward(d_g, x, rates, biases, ctx.edges, ctx.bound)
        return dq, dk, dv, d_x, d_beta, d_rates, d_biases, None, None, None
