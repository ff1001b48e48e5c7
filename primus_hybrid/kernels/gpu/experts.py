"""All experts' products in one launch: torch's kernel where it has one, and otherwise ours."""

from torch import Tensor

from primus_hybrid.compat.grouped_mm import grouped_mm, has_grouped_mm
from primus_hybrid.kernels.chunked.experts import ChunkedGroupedLinear
from primus_hybrid.kernels.gpu.grouped import GroupedGemm
from primus_hybrid.kernels.main_grad import main_grad_of


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor, unfused: frozenset[str]) -> Tensor:
    if "experts" in unfused:
        return ChunkedGroupedLinear.apply(x, weight, counts.tolist())
    if has_grouped_mm(x, weight):
        return grouped_mm(x, weight, counts)
    return GroupedGemm.apply(x.contiguous(), weight.contiguous(), counts, main_grad_of(weight))
