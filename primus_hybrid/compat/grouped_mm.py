"""torch's one-launch product for all experts. Its public name is newer than the oldest supported release."""

import torch
from torch import Tensor


def has_grouped_mm(x: Tensor, weight: Tensor) -> bool:
    """Whether there is a true grouped kernel. Elsewhere torch would loop too, after waiting for the device."""
    return (
        x.is_cuda
        and torch.version.hip is None
        and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
        and x.dtype == torch.bfloat16
        and len(x) > 0
        and len(weight) < 1024
        and all(size % 8 == 0 for size in weight.shape[1:])
    )


def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """x [N, in], weight [E, out, in]; ends [E] in int32 on the device: where each expert's tokens stop."""
    out = torch._grouped_mm(x.contiguous(), weight.contiguous().mT, offs=ends)
    if out.requires_grad:  # The backward kernels refuse a broadcast gradient.
        out.register_hook(Tensor.contiguous)
    return out
