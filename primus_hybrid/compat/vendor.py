"""Whose choice of kernels a run takes, where AMD's GPUs and NVIDIA's differ."""

import os

import torch


def takes_amd_kernels() -> bool:
    """On ROCm, or with `PRIMUS_AMD_KERNELS=1`, by which an NVIDIA GPU can test what an AMD one would run."""
    return torch.version.hip is not None or os.environ.get("PRIMUS_AMD_KERNELS") == "1"
