"""Matrix products in FP8. The scales come from the tensors at hand, so there is no state to save or to warm up.

Each row of a matrix has its own scale, so the kernel that makes a row can cast it too. Scales are powers of two. How a
layout cuts a matrix therefore changes no rounding, except of values too small for the format.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from primus_hybrid.errors import UserError
from primus_hybrid.kernels.main_grad import accumulate_gemm, main_grad_of
from primus_hybrid.shapes.base import FP8_ALIGNMENT

SMALLEST_SCALE = 2.0**-100


def fp8_format(device: torch.device) -> torch.dtype:
    """The type with a 3-bit mantissa that the device multiplies. That of MI300X and MI325X ends at 240, not 448."""
    if device.type != "cuda":
        return torch.float8_e4m3fn
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName if torch.version.hip else ""
    if architecture.startswith("gfx942"):
        return torch.float8_e4m3fnuz
    if architecture.startswith(("gfx950", "gfx12")) if torch.version.hip else (gpu.major, gpu.minor) >= (8, 9):
        return torch.float8_e4m3fn
    raise UserError(f"precision=fp8 needs a GPU that multiplies in FP8, and {gpu.name} does not. Use precision=bf16.")


@dataclass(frozen=True)
class Cast:
    """Stands for `values * scales`. The scales are fp32: [rows, 1], or [1, 1] for the whole matrix."""

    values: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, rows: int, columns: int, dtype: torch.dtype, like: Tensor) -> "Cast":
        return cls(like.new_empty(rows, columns, dtype=dtype), like.new_empty(rows, 1, dtype=torch.float32))

    def widened(self) -> Tensor:
        return self.values.float() * self.scales


def _root(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def version_of(x: Tensor) -> int:
    """Grows with each change in place. Under `torch.inference_mode` nothing counts them."""
    return 0 if x.is_inference() else x._version


def with_cast(x: Tensor, cast: Cast | None) -> Tensor:
    """Sends a new tensor's cast along with it, through autograd and views, to the product that will read it."""
    if cast is not None:
        vars(_root(x))["cast"] = cast, version_of(x)
    return x


def take_cast(x: Tensor) -> Cast | None:
    """The cast that came with x, if it still stands for just these values."""
    cast, version = vars(_root(x)).pop("cast", (None, None))
    fits = cast is not None and x.is_contiguous() and x.numel() == cast.values.numel() and version == version_of(x)
    return cast if fits else None


class EmulatedFp8:
    """Rounds as a GPU does, and multiplies in fp32."""

    def rows(self, x: Tensor, dtype: torch.dtype) -> Cast:
        """x [rows, columns] with the smallest scale that fits each row into `dtype`."""
        needed = (x.abs().amax(1, keepdim=True).float() * (1 / torch.finfo(dtype).max)).clamp(min=SMALLEST_SCALE)
        scales = needed.double().log2().ceil().exp2().float()
        return Cast((x / scales).to(dtype), scales)

    def of(self, x: Tensor, dtype: torch.dtype) -> Cast:
        cast = take_cast(x)
        return cast if cast and (cast.values.shape, cast.values.dtype) == (x.shape, dtype) else self.rows(x, dtype)

    def transposed(self, cast: Cast) -> Cast:
        """A product sums over columns, which cannot have scales of their own, so they all get the largest.

        Zeros pad the columns to a size that FP8 products take.
        """
        scale = cast.scales.amax(0, keepdim=True)
        values = F.pad((cast.values.float() * (cast.scales / scale)).T, (0, -len(cast.values) % FP8_ALIGNMENT))
        return Cast(values.contiguous().to(cast.values.dtype), scale)

    def product(self, left: Cast, right: Cast, dtype: torch.dtype, fast: bool = False) -> Tensor:
        """`left @ right.T`. `fast` lets a GPU add up with fewer bits."""
        return (left.widened() @ right.widened().T).to(dtype)


class Fp8Linear(torch.autograd.Function):
    """`Kernels.fp8_linear`. Of an input that only FP8 products read, the backward pass keeps the cast alone."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, rows: int, dtype: torch.dtype, fp8: EmulatedFp8
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        cast = fp8.of(x, dtype)
        ctx.save_for_backward(weight, cast.values, cast.scales, x if rows < len(weight) else None)
        ctx.rows, ctx.fp8, ctx.main_grad = rows, fp8, main_grad_of(weight)
        return fp8.product(cast, fp8.rows(weight[:rows], dtype), x.dtype, fast=True), x @ weight[rows:].T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_narrow: Tensor, d_precise: Tensor) -> tuple[Tensor | None, ...]:
        weight, values, scales, x = ctx.saved_tensors
        rows, fp8, total = ctx.rows, ctx.fp8, ctx.main_grad
        d_out = fp8.of(d_narrow.contiguous(), values.dtype)
        d_x = d_weight = None
        if ctx.needs_input_grad[0]:
            d_x = fp8.product(d_out, fp8.transposed(fp8.rows(weight[:rows], values.dtype)), weight.dtype)
            if x is not None:
                d_x.addmm_(d_precise, weight[rows:])
        if ctx.needs_input_grad[1]:
            if total is None:
                total = d_weight = torch.zeros_like(weight)
            total[:rows] += fp8.product(fp8.transposed(d_out), fp8.transposed(Cast(values, scales)), weight.dtype)
            if x is not None:
                accumulate_gemm(total[rows:], d_precise.T, x)
        return d_x, d_weight, None, None, None
