"""Imported once by the fork server, so that each test process starts with everything loaded."""

import gc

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
