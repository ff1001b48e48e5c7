"""torch's FP8 product. Its public name is newer than the oldest supported release."""

import torch
from torch import Tensor


def scaled_mm(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, dtype: torch.dtype, fast: bool
) -> Tensor:
    """`left @ right.T` for contiguous matrices. The scales are [rows, 1], or [1, 1] for a whole matrix."""
    if len(left_scales) > 1:  # torch takes scales by row for both matrices or for neither.
        right_scales = right_scales.expand(len(right), 1).contiguous()
    return torch._scaled_mm(left, right.T, left_scales, right_scales.view(1, -1), out_dtype=dtype, use_fast_accum=fast)
