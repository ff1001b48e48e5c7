"""Whether the GPU is the stand-in of `tools/simulate_gpu`, on which nothing is computed."""

import os

from primus_hybrid.errors import UserError

VARIABLE = "PRIMUS_SIMULATED"


def is_simulated() -> bool:
    return bool(os.environ.get(VARIABLE))


def refuse_simulation(what: str) -> None:
    """For work whose whole result would be a value or a speed."""
    if is_simulated():
        raise UserError(f"A simulated GPU computes nothing, so {what} would mean nothing. Run it without simulate_gpu.")
