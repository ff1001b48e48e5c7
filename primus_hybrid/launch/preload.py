"""Imported by the fork server that starts CPU ranks, so that a restart does not import everything again."""

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.launch.children import tie_to_parent

tie_to_parent()
import_megatron(cpu=True)

import primus_hybrid.training.startup  # noqa: E402, F401
