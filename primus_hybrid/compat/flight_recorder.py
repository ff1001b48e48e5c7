"""What torch's flight recorder holds of this rank's latest collectives, over gloo and over NCCL or RCCL."""

import json
from typing import Any

import torch
import torch.distributed as dist

_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
"""A build without NCCL lacks the second."""


def _entries() -> list[dict[str, Any]]:
    c10d = torch._C._distributed_c10d
    dumps = (getattr(c10d, name)(includeCollectives=True, onlyActive=False) for name in _DUMPS if hasattr(c10d, name))
    return [entry for dump in dumps for entry in json.loads(dump).get("entries", [])]


def collectives() -> tuple[dict[str, int], list[dict[str, Any]]]:
    """The number of the last collective that this rank entered in each group, and each group's first unfinished one.

    It may be called from another thread while the rank waits.
    """
    if not dist.is_initialized():
        return {}, []
    world = dist.distributed_c10d._world
    members = {name: list(world.pg_group_ranks[group]) for group, name in world.pg_names.items()}
    entered: dict[str, int] = {}
    unfinished: dict[str, dict[str, Any]] = {}
    for entry in _entries():
        (group, purpose), number = entry["process_group"], entry["collective_seq_id"]
        if entry["is_p2p"] or group not in members:
            continue
        entered[group] = number
        if not entry["retired"] and group not in unfinished:
            found = {"operation": entry["profiling_name"], "number": number, "group": group, "purpose": purpose}
            unfinished[group] = found | {"members": members[group]}
    return entered, list(unfinished.values())
