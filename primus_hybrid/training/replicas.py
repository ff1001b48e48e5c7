"""Ranks that hold copies of the same weights compare checksums, to catch a fault that leaves the values finite."""

from collections import Counter, defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from primus_hybrid.errors import TransientError
from primus_hybrid.hardware.topology import this_host
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.simulation import is_simulated
from primus_hybrid.units import some

_INTEGERS = {2: torch.int16, 4: torch.int32}
CHUNK = 1 << 24
"""Values that are summed at once. A GPU makes a wider copy of them."""
Key = tuple[str, tuple[int, ...], int, int]
"""A tensor's name, the offset of a block in it, and the pipeline stage and TP rank whose copies must agree."""


class Corruption(TransientError):
    def __init__(self, message: str, host: str) -> None:
        """`host` is empty unless the fault lies on one for certain."""
        super().__init__(message)
        self.host = host


def _checksum(values: Tensor) -> Tensor:
    """The sum of the bits as integers. It is exact in any order, and any one flipped bit changes it."""
    integers = values.view(-1).view(_INTEGERS[values.element_size()])
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in integers.split(CHUNK)]).sum()


def _checksums(optimizer: Optimizer) -> dict[Key, int]:
    model = optimizer.model
    optimizer.gather_weights()
    groups = model.runtime.groups
    # Without sequence parallelism, each TP rank works out the gradient of a shared tensor, with rounding of its own.
    tp_rank = 0 if model.config.parallel.sequence_parallel else groups.tp.rank()
    sums = {}
    for part in model.param_slices:
        place = part.region.offset, groups.pp.rank(), tp_rank
        sums[part.name, *place] = _checksum(part.view(part.param))
        for kind, values in optimizer.replicated_state(part).items():
            sums[f"{kind}/{part.name}", *place] = _checksum(values)
    return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))


def _mismatch(step: int, gathered: list[tuple[str, dict[Key, int]]]) -> tuple[str, str] | None:
    """The message and the host of the first tensor whose copies differ."""
    copies: dict[Key, dict[int, int]] = defaultdict(dict)
    for rank, (_, checksums) in enumerate(gathered):
        for key, checksum in checksums.items():
            copies[key][rank] = checksum
    for (name, *_), by_rank in copies.items():
        (commonest, votes), *others = Counter(by_rank.values()).most_common()
        if not others:
            continue
        has_majority = votes > others[0][1]
        suspects = [rank for rank, checksum in by_rank.items() if checksum != commonest or not has_majority]
        named = some([f"rank {rank} on {gathered[rank][0]}" for rank in suspects], 4)
        if has_majority:
            finding = f"{name} of {named} differs from its {votes} other copies"
        else:
            finding = f"the copies of {name} differ between {named}, and no majority says which is right"
        hosts = {gathered[rank][0] for rank in suspects}
        return f"Silent corruption: {finding}. Step {step} was not saved.", hosts.pop() if len(hosts) == 1 else ""
    return None


def require_equal_replicas(optimizer: Optimizer, step: int, cpu_group: dist.ProcessGroup) -> None:
    """All ranks call this together, and all raise."""
    if cpu_group.size() == 1:
        return
    leads = cpu_group.rank() == 0
    gathered: list = [None] * cpu_group.size()
    dist.gather_object((this_host(), _checksums(optimizer)), gathered if leads else None, group=cpu_group, group_dst=0)
    found = [_mismatch(step, gathered) if leads and not is_simulated() else None]
    dist.broadcast_object_list(found, group=cpu_group, group_src=0)
    if found[0]:
        raise Corruption(*found[0])
