"""Running a child under NVIDIA's compute-sanitizer, which finds a kernel's accesses outside its tensors."""

import dataclasses
import os
import shutil
from pathlib import Path

from primus_hybrid.bench.process import Children

SANITIZER = "compute-sanitizer"
OPTIONS = (
    "--tool=memcheck",
    "--error-exitcode=1",
    "--padding=256",  # An overrun must not land in the next tensor.
    "--report-api-errors=no",  # torch probes the driver with calls that are meant to fail.
    "--target-processes=application-only",  # Not Triton's compilers.
    "--launch-timeout=0",  # The imports take longer than it would wait for CUDA to start.
)


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(SANITIZER) or shutil.which(toolkit / "bin" / SANITIZER)


def sanitized(children: Children) -> Children:
    """Each tensor gets an allocation of its own. Inside torch's large blocks, no access would be out of bounds."""
    allocator = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTORCH_ALLOC_CONF": "expandable_segments:False"}
    return dataclasses.replace(children.with_variables(**allocator), launcher=(find_sanitizer() or SANITIZER, *OPTIONS))
