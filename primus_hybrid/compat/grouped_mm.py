"""torch's one-launch product for all experts. Its public name is newer than the oldest supported release."""

import torch
from torch import Tensor

from primus_hybrid.compat.pinned import send
from primus_hybrid.compat.vendor import takes_amd_kernels


def has_grouped_mm(x: Tensor, weight: Tensor) -> bool:
    """Whether there is a true grouped kernel. Elsewhere torch would loop too, after waiting for the device."""
    return (
        x.is_cuda
        and not takes_amd_kernels()
        and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
        and x.dtype == torch.bfloat16
        and len(x) > 0
        and len(weight) < 1024
        and all(size % 8 == 0 for size in weight.shape[1:])
    )


def grouped_mm(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """x [N, in], weight [E, out, in]; counts [E] on the host: each expert's tokens."""
    matrices = weight.contiguous().mT
    idle = (counts == 0).nonzero()[:, 0]
    if matrices.requires_grad and len(idle):
        # On Blackwell the kernel leaves an idle expert's gradient unwritten: pytorch issue 172439.
        idle = send(idle, x.device)
        matrices.register_hook(lambda gradient: gradient.index_fill_(0, idle, 0))
    out = torch._grouped_mm(x.contiguous(), matrices, offs=send(counts.cumsum(0, dtype=torch.int32), x.device))
    if out.requires_grad:  # The backward kernels refuse a broadcast gradient.
        out.register_hook(Tensor.contiguous)
    return out
