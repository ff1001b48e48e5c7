"""What an optimizer keeps and costs, free of torch. Checkpoints, the planner and the update itself read it."""

from dataclasses import dataclass

from primus_hybrid.config import Config


@dataclass(frozen=True)
class OptimizerShape:
    name: str
    states: tuple[str, ...]
    """The fp32 tensors that it keeps for each parameter, by their names in a checkpoint."""

    @classmethod
    def from_config(cls, config: Config) -> "OptimizerShape":
        return ADAMW

    def bytes_per_parameter(self, itemsize: int) -> int:
        """With the master weight, which a parameter that is in fp32 does not need."""
        return 4 * (len(self.states) + (itemsize < 4))


ADAMW = OptimizerShape("adam", ("exp_avg", "exp_avg_sq"))
