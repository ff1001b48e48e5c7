"""All experts' products in one launch."""

from torch import Tensor

from primus_hybrid.compat.grouped_mm import grouped_mm, has_grouped_mm
from primus_hybrid.kernels.chunked.experts import GroupedLinear


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor, unfused: frozenset[str]) -> Tensor:
    if "experts" in unfused or not has_grouped_mm(x, weight):
        return GroupedLinear.apply(x, weight, counts.tolist())
    return grouped_mm(x, weight, counts)
