"""What an optimizer keeps and costs, free of torch. Checkpoints, the planner and the update itself read it."""

from dataclasses import dataclass

from primus_hybrid.config import Config
from primus_hybrid.shapes.base import TensorSpec

ROUND_VALUES = 2**25
"""Muon works through the matrices in rounds, and a rank handles this many values in one, or else a single matrix."""


@dataclass(frozen=True)
class OptimizerShape:
    name: str
    states: tuple[str, ...]
    """The fp32 tensors that it keeps for each parameter, by their names in a checkpoint."""

    @classmethod
    def of(cls, config: Config, spec: TensorSpec) -> "OptimizerShape":
        """The rule that updates this tensor."""
        return MUON if config.optimizer.optimizer == MUON.name and spec.is_linear_map else ADAMW

    def bytes_per_parameter(self, itemsize: int) -> int:
        """With the master weight, which a parameter that is in fp32 does not need."""
        master = 4 if itemsize < 4 else 0
        return 4 * len(self.states) + master


ADAMW = OptimizerShape("adam", ("exp_avg", "exp_avg_sq"))
MUON = OptimizerShape("muon", ("momentum",))
FROZEN = OptimizerShape("frozen", ())


def newton_schulz_flops(spec: TensorSpec) -> float:
    """Of one step: the Gram matrix, its square, and the product with that."""
    sides = (sorted((rows, spec.shape[1])) for rows in spec.matrix_rows)
    return max(spec.experts, 1) * sum(4 * short**2 * long + 2 * short**3 for short, long in sides)
