"""A box inside a tensor."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Region:
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.shape, strict=True))

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def rows(self, first: int, stop: int) -> "Region":
        """The part between these indices of its first axis."""
        return Region((self.offset[0] + first, *self.offset[1:]), (stop - first, *self.shape[1:]))

    def overlap(self, other: "Region") -> "Region":
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices, strict=True))
        return Region(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def inside(self, outer: "Region") -> tuple[slice, ...]:
        """Indexes this region in a tensor that holds `outer`."""
        return Region(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.shape).slices
