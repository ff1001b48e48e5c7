"""Splits a fused projection so that its parts' gradients are written side by side, and need no joining."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class _Buffer:
    """The gradient of one projection, laid out as the projection is. It exists from its first use going backward."""

    def __init__(self, size: int) -> None:
        self.size, self.claimed = size, set[tuple[int, int]]()
        self.values: Tensor | None = None

    def place_of(self, x: Tensor) -> Callable[[], Tensor]:
        layout, dtype, device = (x.shape, x.stride(), x.storage_offset()), x.dtype, x.device

        def place() -> Tensor:
            if self.values is None:
                self.values = torch.empty(self.size, dtype=dtype, device=device)
            return self.values.as_strided(*layout)

        return place


def gradient_place(x: Tensor) -> Callable[[], Tensor]:
    """For a forward pass whose backward pass writes all of x's gradient. Gives what makes the tensor to write to."""
    buffer, part = vars(x).get("gradient_buffer"), (int(x.storage_offset()), x.numel())
    # A second reader of the same part must not overwrite what the first wrote.
    if buffer is None or part in buffer.claimed:
        shape, dtype, device = x.shape, x.dtype, x.device
        return lambda: torch.empty(shape, dtype=dtype, device=device)
    buffer.claimed.add(part)
    return buffer.place_of(x)


def has_place(x: Tensor) -> bool:
    return "gradient_buffer" in vars(x)


def with_place(x: Tensor) -> Tensor:
    """Makes a view of a wider matrix behave as a part of a split projection."""
    vars(x)["gradient_buffer"] = _Buffer(x.untyped_storage().nbytes() // x.itemsize)
    return x


def reshaped(x: Tensor, *shape: int) -> Tensor:
    """`x.reshape`, for a part that shall keep its place."""
    result = x.reshape(shape)
    if has_place(x) and result._base is x._base:
        vars(result)["gradient_buffer"] = vars(x)["gradient_buffer"]
    return result


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: list[int], buffer: _Buffer) -> tuple[Tensor, ...]:
        ctx.widths, ctx.buffer, ctx.whole = widths, buffer, buffer.place_of(x)
        return x.split(widths, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor, None, None]:
        whole = ctx.whole()
        for place, d_part in zip(whole.split(ctx.widths, -1), d_parts, strict=True):
            in_place = d_part.untyped_storage() is whole.untyped_storage()
            if not (in_place and d_part.storage_offset() == place.storage_offset()):
                place.copy_(d_part)
        ctx.buffer.values = None
        return whole, None, None


def split_projection(x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
    """`x.split(widths, -1)` for a new x. A kernel that reads a part may ask for its `gradient_place`."""
    if len(widths) == 1:
        return (x,)
    buffer = _Buffer(x.untyped_storage().nbytes() // x.itemsize)
    parts = _Split.apply(x, list(widths), buffer)
    for part in parts:
        vars(part)["gradient_buffer"] = buffer
    return parts
