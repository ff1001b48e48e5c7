"""Scaling, clipping, AdamW and the cast to bf16, in one pass and one launch for any number of tensors."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from primus_hybrid.compat.pinned import send

BLOCK = 4096
Slot = Sequence[Tensor | None]
"""A weight, its gradient and its two moments, flat and in fp32; then the model's bf16 values for it, or None."""


@triton.jit
def _pointers(address: tl.tensor, index: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + index


@triton.jit
def _update(slot: tl.tensor, first: tl.tensor, numbers: tl.tuple, BLOCK: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    index = first + tl.arange(0, BLOCK)
    inside = None if ALIGNED else index < tl.load(slot + 5)
    scale, clip, beta1, rest1, beta2, rest2, eps, decay, step_size, correction = numbers
    weights = _pointers(tl.load(slot), index, tl.float32, ALIGNED)
    means = _pointers(tl.load(slot + 2), index, tl.float32, ALIGNED)
    squares = _pointers(tl.load(slot + 3), index, tl.float32, ALIGNED)
    grad = tl.load(_pointers(tl.load(slot + 1), index, tl.float32, ALIGNED), inside) * scale * clip
    mean = beta1 * tl.load(means, inside) + rest1 * grad
    square = beta2 * tl.load(squares, inside) + rest2 * grad * grad
    weight = tl.load(weights, inside)
    weight -= decay * weight
    weight -= tl.div_rn(step_size * mean, tl.sqrt_rn(square) * correction + eps)
    tl.store(weights, weight, inside)
    tl.store(means, mean, inside)
    tl.store(squares, square, inside)
    rounded = tl.load(slot + 4)
    if rounded != 0:
        tl.store(_pointers(rounded, index, tl.bfloat16, ALIGNED), weight.to(tl.bfloat16), inside)


@triton.jit
def adamw_kernel(
    owners: tl.tensor,
    slots: tl.tensor,
    rates: tl.tensor,
    scale: tl.tensor,
    clip: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `slots` has a `Slot`'s five addresses, its length, its first block, and whether all five are aligned."""
    owner = tl.load(owners + tl.program_id(0))
    slot, own = slots + 8 * owner, rates + 3 * owner
    first, length = (tl.program_id(0) - tl.load(slot + 6)) * BLOCK, tl.load(slot + 5)
    numbers = (tl.load(scale), clip, beta1, rest1, beta2, rest2, eps, tl.load(own), tl.load(own + 1), tl.load(own + 2))
    if (tl.load(slot + 7) != 0) & (first + BLOCK <= length):  # These blocks move 16 bytes at a time.
        _update(slot, first, numbers, BLOCK, True)
    else:
        _update(slot, first, numbers, BLOCK, False)


class OnePassAdamW:
    def __init__(
        self, weights: list[Tensor], betas: tuple[float, float], eps: float, eps_factors: Sequence[float] = ()
    ) -> None:
        self.eps_factors = eps_factors or [1.0] * len(weights)
        self.lengths, self.betas, self.eps = list(map(len, weights)), betas, float(eps)
        self.device = weights[0].device if weights else torch.device("cpu")
        blocks = torch.tensor([triton.cdiv(length, BLOCK) for length in self.lengths], dtype=torch.long)
        self.first_blocks = (blocks.cumsum(0) - blocks).tolist()
        self.owners = send(torch.repeat_interleave(blocks).int(), self.device)
        self.one = torch.ones((), dtype=torch.float32, device=self.device)

    def _row(self, slot: Slot, length: int, first_block: int) -> list[int]:
        """The kernel gets bare addresses, so nothing after this would notice a tensor of the wrong kind."""
        for x, dtype in zip(slot, (*[torch.float32] * 4, torch.bfloat16), strict=True):
            if x is not None and not (x.dtype == dtype and x.shape == (length,) and x.is_contiguous()):
                raise ValueError(f"AdamW needs {length} adjacent values in {dtype}, not {x.dtype} {tuple(x.shape)}.")
        addresses = [0 if x is None else x.data_ptr() for x in slot]
        return [*addresses, length, first_block, not any(address % 16 for address in addresses)]

    def step(
        self,
        slots: Sequence[Slot],
        steps: list[int],
        decays: list[float],
        lr: float | list[float],
        scale: Tensor | None,
        clip: float,
    ) -> None:
        """`steps` count this one. Gradients are read times `clip` and the fp32 scalar `scale`, and not written."""
        if not len(self.owners):
            return
        beta1, beta2 = map(float, self.betas)
        rows = [self._row(*row) for row in zip(slots, self.lengths, self.first_blocks, strict=True)]
        lrs = lr if isinstance(lr, list) else [lr] * len(slots)
        # The kernel has one epsilon. To divide both moments by a factor is to multiply that by it.
        rates = [
            (rate * decay, rate / (1 - beta1**step) / eps_factor, (1 - beta2**step) ** -0.5 / eps_factor)
            for rate, step, decay, eps_factor in zip(lrs, steps, decays, self.eps_factors, strict=True)
        ]
        tables = torch.tensor(rows, dtype=torch.long), torch.tensor(rates, dtype=torch.float32)
        numbers = self.one if scale is None else scale, float(clip), beta1, 1 - beta1, beta2, 1 - beta2, self.eps
        adamw_kernel[(len(self.owners),)](
            self.owners, *(send(table, self.device) for table in tables), *numbers, BLOCK, num_warps=8
        )
