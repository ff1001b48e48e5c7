"""The host's memory, within the limits of this process's cgroup. Slurm and Kubernetes kill a job at those."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class _Files(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, str]
    """The entries of `memory.stat` that the kernel can reclaim. Shared memory is not among them."""


_V1 = _Files("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Files("", "memory.max", "memory.current", ("active_file", "inactive_file"))


class _Limit(NamedTuple):
    total: int
    free: int


def _limit_of(folder: Path, files: _Files) -> _Limit | None:
    try:
        total = int((folder / files.limit).read_text())
    except (OSError, ValueError):  # It is hidden from a container, or says "max".
        return None
    try:
        usage = int((folder / files.usage).read_text())
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:  # A sandbox such as gVisor shows only some of the files.
        return _Limit(total, total)
    reclaimable = sum(int(stat.get(name, 0)) for name in files.page_cache)
    return _Limit(total, max(total - usage + reclaimable, 0))


def _limits() -> Iterator[_Limit]:
    """Of this process's cgroup and of its ancestors. A container may see its own cgroup as the root."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _V1 if controllers else _V2
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            limit = _limit_of(CGROUPS / files.mount / ancestor, files)
            if limit:
                yield limit


def host_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit.total for limit in _limits())])


def free_host_memory() -> int:
    """The bytes that can still be allocated, counting the page cache that would give way."""
    return min([psutil.virtual_memory().available, *(limit.free for limit in _limits())])
