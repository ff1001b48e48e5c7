"""Settings of the whole process that training on a CPU needs to be fast."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    """Call once, before the first parallel operation: torch's worker threads inherit the floating-point mode."""
    # Decayed values pass through the denormal range, where many CPUs are a hundred times slower.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large tensor is mapped afresh, and every step pays for its page faults again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
