"""Megatron-Core's parallel linears and embedding, with gradients that go straight to `main_grad`, or in FP8."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.parallel_state import get_global_memory_buffer
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from primus_hybrid.kernels import Kernels
from primus_hybrid.kernels.main_grad import accumulate_gemm, main_grad_of
from primus_hybrid.kernels.shared_gradient import split_projection

ROW_ALIGNMENT = 16
"""Elements. Triton reads 16 bytes at a time only from rows whose stride this divides, and otherwise 2."""


def _gather(x: Tensor, group: ProcessGroup) -> tuple[Tensor, Any]:
    """All ranks' tokens, in the buffer that Megatron keeps for this, once the second result has been waited for."""
    whole = get_global_memory_buffer().get_tensor((len(x) * group.size(), *x.shape[1:]), x.dtype, "mpu")
    return whole, dist.all_gather_into_tensor(whole, x.contiguous(), group=group, async_op=True)


class _Linear(torch.autograd.Function):
    """`group` sums the input's gradient. With `shared_out`, its ranks each hold a share of the tokens.

    With `padded`, the result's rows begin at multiples of `ROW_ALIGNMENT`. Going backward, each exchange runs
    beside a product.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, group: ProcessGroup | None, shared_out: bool, padded: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad, ctx.group, ctx.shared_out = main_grad_of(weight), group, shared_out
        if group and shared_out:
            x, gathering = _gather(x, group)
            gathering.wait()
        if not padded:
            return x @ weight.T
        wide = x.new_empty(*x.shape[:-1], len(weight) + -len(weight) % ROW_ALIGNMENT)
        wide[..., len(weight) :] = 0  # TunableOp compares its candidates' results there too.
        out = wide[..., : len(weight)].detach()
        torch.mm(x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), group, summing = ctx.saved_tensors, ctx.group, None
        whole, gathering = _gather(x, group) if group and ctx.shared_out else (x, None)
        d_out = d_out.reshape(-1, len(weight))
        d_x = d_whole = (d_out @ weight).view(whole.shape) if ctx.needs_input_grad[0] else None
        if gathering:
            gathering.wait()
        if gathering and d_x is not None:
            d_x = x.new_empty(x.shape)
            summing = dist.reduce_scatter_tensor(d_x, d_whole, group=group, async_op=True)
        elif group and d_x is not None:
            summing = dist.all_reduce(d_x, group=group, async_op=True)
        d_weight, inputs = None, whole.reshape(len(d_out), -1)
        if ctx.main_grad is not None:
            accumulate_gemm(ctx.main_grad, d_out.T, inputs)
        elif ctx.needs_input_grad[1]:
            d_weight = d_out.T @ inputs
        if summing:
            summing.wait()
        return d_x, d_weight, None, None, None


def _summed(x: Tensor, group: ProcessGroup, shared_out: bool) -> Tensor:
    """The sum of the ranks' partial results [tokens, ...]: whole, or this rank's share of the tokens."""
    if group.size() == 1:
        return x
    add_up = (
        tp.reduce_scatter_to_sequence_parallel_region if shared_out else tp.reduce_from_tensor_model_parallel_region
    )
    return add_up(x, group=group)


def _is_plain(group: ProcessGroup) -> bool:
    """Whether a linear is one product and no more. For the few tokens of decoding, all else would take longer."""
    return not torch.is_grad_enabled() and group.size() == 1


class ColumnLinear(tp.ColumnParallelLinear):
    def forward(self, x: Tensor, *args: Any, pad_rows: bool = False, **kwargs: Any) -> tuple[Tensor, None]:
        padded = pad_rows and len(self.weight) % ROW_ALIGNMENT != 0
        if _is_plain(self.tp_group) and not (padded or args or kwargs):
            return F.linear(x, self.weight), None
        if main_grad_of(self.weight) is None and not padded:
            return super().forward(x, *args, **kwargs)
        group = self.tp_group if self.tp_group.size() > 1 else None
        return _Linear.apply(x, self.weight, group, self.sequence_parallel, padded), None


class RowLinear(tp.RowParallelLinear):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        if _is_plain(self.tp_group):
            return F.linear(x, self.weight), None
        if main_grad_of(self.weight) is None:
            return super().forward(x)
        partial = _Linear.apply(x, self.weight, None, False, False)  # No exchange of x, and no padding.
        return _summed(partial, self.tp_group, self.sequence_parallel), None


class _InFp8:
    """The first `fp8_rows` rows of the weight are multiplied in FP8, and the others as they are."""

    weight: Tensor

    def __init__(self, *args: Any, kernels: Kernels, fp8_rows: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kernels, self.fp8_rows = kernels, fp8_rows

    def products(self, x: Tensor) -> list[Tensor]:
        assert self.kernels.fp8
        results = self.kernels.fp8_linear(x.flatten(0, -2), self.weight, self.fp8_rows, self.kernels.fp8)
        return [result.unflatten(0, x.shape[:-1]) for result in results if result.shape[1]]


class Fp8ColumnLinear(_InFp8, tp.ColumnParallelLinear):
    def forward(self, x: Tensor, widths: Sequence[int] | None = None) -> tuple[Any, None]:
        """With `widths`, it gives the result in such parts, which saves joining the two products."""
        if self.tp_group.size() > 1:
            shared_out = self.sequence_parallel
            spread = tp.gather_from_sequence_parallel_region if shared_out else tp.copy_to_tensor_model_parallel_region
            x = spread(x, group=self.tp_group)
        narrow, *precise = self.products(x)
        if widths is None:
            return torch.cat([narrow, *precise], -1) if precise else narrow, None
        count = list(accumulate(widths)).index(self.fp8_rows) + 1
        others = precise[0].split(list(widths[count:]), -1) if precise else ()
        return (*split_projection(narrow, widths[:count]), *others), None


class Fp8RowLinear(_InFp8, tp.RowParallelLinear):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _summed(self.products(x)[0], self.tp_group, self.sequence_parallel), None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, fused: bool) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.main_grad, ctx.fused = main_grad_of(weight), fused
        return F.embedding(rows, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, None, None]:
        rows, d_out = ctx.saved_tensors[0].flatten(), d_out.flatten(0, -2)
        if ctx.fused:
            from primus_hybrid.kernels.gpu.embedding import add_rows

            add_rows(ctx.main_grad, rows, d_out)
        else:
            ctx.main_grad.index_add_(0, rows, d_out.float())
        return None, None, None


class Embedding(tp.VocabParallelEmbedding):
    """Going backward, it touches only the rows of the tokens that it met."""

    fused, multiplier = False, 1.0

    @classmethod
    def take_over(cls, module: tp.VocabParallelEmbedding, kernels: Kernels, multiplier: float = 1.0) -> None:
        """Megatron takes no spec for its embedding."""
        module.__class__ = cls
        module.fused, module.multiplier = kernels.fuses("weight_gradients"), multiplier

    def forward(self, tokens: Tensor) -> Tensor:
        found = self._look_up(tokens)
        return found if self.multiplier == 1 else found * self.multiplier

    def _look_up(self, tokens: Tensor) -> Tensor:
        if main_grad_of(self.weight) is None:
            return super().forward(tokens)
        if self.tp_group.size() == 1:
            found = _LookUp.apply(tokens, self.weight, self.fused)
        else:
            own = (tokens >= self.vocab_start_index) & (tokens < self.vocab_end_index)
            found = _LookUp.apply((tokens - self.vocab_start_index) * own, self.weight, self.fused) * own[..., None]
        if self.reduce_scatter_embeddings:
            found = found.transpose(0, 1).contiguous()
        return _summed(found, self.tp_group, self.reduce_scatter_embeddings)
