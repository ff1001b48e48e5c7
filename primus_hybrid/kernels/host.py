"""Settings of the whole process that training on a CPU needs to be fast."""

import ctypes
import mmap
import os
import platform
import resource
from functools import cache
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1
_STRICT_OVERCOMMIT = "2"


def _addresses_are_free() -> bool:
    """Whether memory that is never touched counts against no limit."""
    policy = Path("/proc/sys/vm/overcommit_memory")
    if not os.access(policy, os.R_OK) or policy.read_text().strip() == _STRICT_OVERCOMMIT:
        return False
    limits = (resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return all(limit == resource.RLIM_INFINITY for limit in limits)


def _use_huge_pages(libc: ctypes.CDLL) -> None:
    """Extends the heap by untouched addresses, and asks Linux for transparent huge pages there.

    The advice covers only addresses that exist already. It takes no memory, and later tensors are made from them.
    """
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


@cache
def _tune_allocator() -> None:
    # Otherwise each large tensor is mapped afresh, and every step pays for its page faults again.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    if _addresses_are_free():
        _use_huge_pages(libc)


def tune_process() -> None:
    """Call before the first parallel operation: torch's worker threads inherit the floating-point mode."""
    # Decayed values pass through the denormal range, where many CPUs are a hundred times slower.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        _tune_allocator()
