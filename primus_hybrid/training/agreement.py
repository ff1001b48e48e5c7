"""Before step 1, the ranks make sure that they are about to train the same run."""

import contextlib
import os
import time
from typing import Any

import torch.distributed as dist

from primus_hybrid.config import Config
from primus_hybrid.config.changes import comparable, shown
from primus_hybrid.config.schema import is_path
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.run import RunFolder

SIGHT_SECONDS = 5
"""A network file system may take a moment to show one node what another has written."""


def from_all_ranks(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _place() -> str:
    topology = Topology.of_this_rank()
    return f"node {topology.node}" if topology.nodes > 1 else f"rank {os.environ.get('RANK', 0)}"


def raise_together(mistake: UserError | None, cpu_group: dist.ProcessGroup) -> None:
    """A mistake that only some ranks see would leave the others waiting."""
    found = from_all_ranks(mistake and (_place(), str(mistake)), cpu_group)
    if first := next(filter(None, found), None):
        raise UserError(first[1] if all(found) else f"On {first[0]}: {first[1]}")


def require_the_same(facts: dict[str, Any], cpu_group: dist.ProcessGroup, remedy: str) -> None:
    (first, expected), *others = from_all_ranks((_place(), facts), cpu_group)
    for place, found in others:
        differences = [
            f"{name} is {shown(expected.get(name))} on {first} and {shown(found.get(name))} on {place}"
            for name in expected | found
            if expected.get(name) != found.get(name)
        ]
        if differences:
            raise UserError(f"The nodes differ: {'; '.join(differences)}. {remedy}")


def _is_own_to_a_node(name: str) -> bool:
    """Nodes may mount things in different places, so what a path holds is compared instead."""
    return is_path(name) or name.startswith("hardware.") or name == "training.max_micro_batch_size"


def shared_settings(config: Config) -> dict[str, Any]:
    values = comparable(config) | {"model.hybrid_layer_pattern": config.model.hybrid_layer_pattern}
    shared = {name: value for name, value in values.items() if not _is_own_to_a_node(name)}
    sources = {f"whether {name} is given": bool(getattr(config.checkpoint, name)) for name in ("load", "branch")}
    return {name.partition(".")[2]: value for name, value in shared.items()} | sources


def _comes_into_sight(run: RunFolder, name: str) -> bool:
    deadline = time.monotonic() + SIGHT_SECONDS
    while not (run.path / name).exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        # Listing a folder makes NFS forget that it has found a name missing there.
        for folder in reversed((run.path / name).absolute().parents):
            with contextlib.suppress(OSError):
                os.listdir(folder)
    return True


def require_one_folder(
    run: RunFolder, claim_file: str | None, has_checkpoints: bool, cpu_group: dist.ProcessGroup
) -> None:
    """Every rank must see the file that the leading one has just put there, unless the run has no checkpoints."""
    said = from_all_ranks((claim_file, has_checkpoints), cpu_group)
    unseen = any(needed for _, needed in said) and not _comes_into_sight(run, said[0][0])
    mistake = UserError(
        f"run_dir {run} is not the folder that the first node writes to. Every node saves a part of each checkpoint, "
        "so give one on a file system that all nodes share."
    )
    raise_together(mistake if unseen else None, cpu_group)
