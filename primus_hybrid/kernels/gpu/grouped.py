"""The experts' products in Triton: one launch for the output and one for each gradient, however many experts."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.compat.pinned import send

TILES = {2: {"SIDE": 128, "DEPTH": 64, "num_warps": 8}, 4: {"SIDE": 64, "DEPTH": 32, "num_warps": 4}}
"""By the bytes of a value. A program owns SIDE x SIDE of the result, and sums DEPTH terms at a time."""
GRADIENT_DEPTH = 32
"""For the weight's gradient, whose two factors both pass through shared memory."""
STAGES = 2
"""More can hang an MI300X, and would not fit its shared memory."""


@triton.jit(do_not_specialize=["strips"])
def grouped_product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    strips: tl.tensor,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x [N, INNER] times each expert's matrix, which lies as [COLUMNS, INNER] if it is TRANSPOSED."""
    across: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    strip = strips + 3 * (tl.program_id(0) // across)
    matrix = weight + tl.load(strip) * (INNER * COLUMNS)
    row = tl.load(strip + 1) + tl.arange(0, SIDE)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    is_row, is_column = row < tl.load(strip + 2), column < COLUMNS
    result = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, INNER, DEPTH):
        term = start + tl.arange(0, DEPTH).to(tl.int64)
        left = tl.load(x + row * INNER + term[None, :], is_row & (term[None, :] < INNER), 0)
        at = column * INNER + term[:, None] if TRANSPOSED else term[:, None] * COLUMNS + column
        right = tl.load(matrix + at, is_column & (term[:, None] < INNER), 0)
        result = tl.dot(left, right, result, input_precision="ieee")
    tl.store(out + row * COLUMNS + column, result, is_row & is_column)


# A `main_grad` lies anywhere in a buffer of any size, so only ALIGNED may tell one binary from another.
@triton.jit(do_not_specialize=["total", "bounds"])
def grouped_weight_gradient_kernel(
    d_out: tl.tensor,
    x: tl.tensor,
    total: tl.tensor,
    bounds: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ADD: tl.constexpr,
    ALIGNED: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes or adds `d_out.T @ x` over each expert's tokens to total [E, OUTPUTS, INPUTS].

    ALIGNED says that 16 divides the address of every row of `total`.
    """
    across: tl.constexpr = (INPUTS + SIDE - 1) // SIDE
    expert = tl.program_id(1).to(tl.int64)
    first, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    row = tl.program_id(0) // across * SIDE + tl.arange(0, SIDE)
    column = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)[None, :]
    # Within a step the offsets have 32 bits and never change. Only the two pointers move.
    term, tokens = tl.arange(0, DEPTH)[:, None], (stop - first).to(tl.int32)
    d_out += first * OUTPUTS
    x += first * INPUTS
    result = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, tokens, DEPTH):
        is_token = term < tokens - start
        left = tl.load(d_out + (term * OUTPUTS + row[None, :]), is_token & (row[None, :] < OUTPUTS), 0)
        right = tl.load(x + (term * INPUTS + column), is_token & (column < INPUTS), 0)
        result = tl.dot(tl.trans(left), right, result, input_precision="ieee")
        d_out += DEPTH * OUTPUTS
        x += DEPTH * INPUTS
    place = total + (expert * OUTPUTS + row[:, None]) * INPUTS + column
    inside = (row[:, None] < OUTPUTS) & (column < INPUTS)
    if ALIGNED:
        place = tl.multiple_of(place, [1, 16])
    if ADD:
        inside &= first < stop
        result += tl.load(place, inside, 0)
    tl.store(place, result, inside)


def _tables(counts: Tensor, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each expert's tokens begin, [E + 1], and the strips of `side` tokens: expert, first token and bound."""
    bounds = np.concatenate([[0], counts.numpy().cumsum()])
    each = -(-np.diff(bounds) // side)
    expert = np.arange(len(each)).repeat(each)
    number = np.arange(len(expert)) - (each.cumsum() - each)[expert]
    strips = np.stack([expert, bounds[expert] + number * side, bounds[expert + 1]], 1)
    both = send(torch.from_numpy(np.concatenate([bounds, strips.ravel()], dtype=np.int64)), device)
    return both[: len(bounds)], both[len(bounds) :].view(-1, 3)


def _multiply(x: Tensor, weight: Tensor, strips: Tensor, transposed: bool) -> Tensor:
    columns, tile = weight.shape[1 if transposed else 2], TILES[x.itemsize]
    out = x.new_empty(len(x), columns)
    if len(x):
        grid = (len(strips) * triton.cdiv(columns, tile["SIDE"]),)
        grouped_product_kernel[grid](x, weight, out, strips, x.shape[1], columns, transposed, **tile, num_stages=STAGES)
    return out


def _weight_gradient(d_out: Tensor, x: Tensor, total: Tensor, bounds: Tensor, add: bool) -> None:
    (experts, outputs, inputs), tile = total.shape, TILES[x.itemsize] | {"DEPTH": GRADIENT_DEPTH}
    if len(x):
        grid = (triton.cdiv(outputs, tile["SIDE"]) * triton.cdiv(inputs, tile["SIDE"]), experts)
        aligned = total.data_ptr() % 16 == 0 and inputs * total.itemsize % 16 == 0
        settings = outputs, inputs, add, aligned
        grouped_weight_gradient_kernel[grid](d_out, x, total, bounds, *settings, **tile, num_stages=STAGES)
    elif not add:
        total.zero_()


class GroupedGemm(torch.autograd.Function):
    """x [N, in] sorted by expert, weight [E, out, in] and any `main_grad`, all contiguous; counts on the host."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor, main_grad: Tensor | None) -> Tensor:
        if (len(counts), int(counts.sum()), x.shape[1]) != (len(weight), len(x), weight.shape[2]):
            raise ValueError(
                f"Tokens {tuple(x.shape)} in groups of {counts.tolist()} do not fit {tuple(weight.shape)}."
            )
        ctx.save_for_backward(x, weight)
        ctx.bounds, ctx.strips = _tables(counts, TILES[x.itemsize]["SIDE"], x.device)
        ctx.main_grad = main_grad
        return _multiply(x, weight, ctx.strips, transposed=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (x, weight), d_out, d_weight = ctx.saved_tensors, d_out.contiguous(), None
        if ctx.main_grad is not None:
            _weight_gradient(d_out, x, ctx.main_grad, ctx.bounds, add=True)
        elif ctx.needs_input_grad[1]:
            d_weight = torch.empty_like(weight)
            _weight_gradient(d_out, x, d_weight, ctx.bounds, add=False)
        d_x = _multiply(d_out, weight, ctx.strips, transposed=False) if ctx.needs_input_grad[0] else None
        return d_x, d_weight, None, None
