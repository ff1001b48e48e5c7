"""Imported once by the fork server, so that each test process starts with everything loaded."""

import gc
import os

from primus_hybrid.compat.quiet import import_megatron

import_megatron(cpu=True)

import pytest  # noqa: E402, F401
import torch.distributed.launcher.api  # noqa: E402
import torch.utils.tensorboard  # noqa: E402, F401

import primus_hybrid.training.startup  # noqa: E402, F401
from primus_hybrid.config import load_config  # noqa: E402

load_config("quickstart")

# The collector would otherwise touch, and so copy, every page in every fork.
gc.freeze()
# With more ranks than cores, a gloo thread that preempts the holder of a lock spins for a whole time slice.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
