"""The values that an update rule is given."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from primus_hybrid.checkpoint import WEIGHT
from primus_hybrid.checkpoint.region import Region


class FlatRange(NamedTuple):
    """`size` values of a named tensor, from `first` in its flattened `region`."""

    region: Region
    first: int
    size: int

    def views(self, matrix: Tensor) -> list[Tensor]:
        """These values in the whole matrix, in order: the rest of a row, whole rows, and the start of a row."""
        block, width, stop = matrix[self.region.slices], self.region.row_size, self.first + self.size
        if block.is_contiguous():
            return [block.view(-1)[self.first : stop]]
        (top, left), (bottom, right) = divmod(self.first, width), divmod(stop, width)
        if top == bottom:
            return [block[top, left:right]]
        return [block[top, left:], block[top + 1 : bottom], block[bottom : bottom + 1, :right]]


@dataclass(eq=False)
class OptimizerShard:
    """Consecutive values of one of Megatron's master weights, with a rule's state for them."""

    name: str
    """Of the first tensor that it reaches into."""
    master: Tensor
    span: slice
    weight_decay: float
    values: dict[str, Tensor]
    """The weight and each part of the state, flat."""
    parameter: Tensor
    first: int
    """Where these values begin in the model's flattened `parameter`."""
    factor: float = 1.0
    """On the learning rate. Under `relative_lr` it changes from step to step."""
    eps_factor: float = 1.0
    """On AdamW's epsilon."""

    @property
    def weight(self) -> Tensor:
        return self.values[WEIGHT]

    @property
    def in_model(self) -> Tensor:
        return self.parameter.detach().view(-1)[self.first : self.first + len(self.weight)]

    @property
    def grad(self) -> Tensor:
        assert self.master.grad is not None
        return self.master.grad.view(-1)[self.span]
