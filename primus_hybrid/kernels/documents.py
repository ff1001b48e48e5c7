"""Where documents begin in a micro-batch."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from primus_hybrid.compat.pinned import send


@dataclass(eq=False)
class Documents:
    """The document boundaries of `rows` x `length` tokens. Every row begins a document.

    Everything is derived on the host and copied to the device once, so no kernel has to wait for the device.
    """

    starts: Tensor
    """[rows, length] bool on the host: true at each document's first token."""
    device: torch.device

    @classmethod
    def whole_rows(cls, rows: int, length: int, device: torch.device) -> "Documents":
        starts = torch.zeros(rows, length, dtype=torch.bool)
        starts[:, 0] = True
        return cls(starts, device)

    @property
    def rows(self) -> int:
        return self.starts.shape[0]

    @property
    def length(self) -> int:
        return self.starts.shape[1]

    @cached_property
    def host_offsets(self) -> Tensor:
        """[documents + 1] int64: the offsets of the documents in the flattened batch."""
        return torch.cat([self.starts.flatten().nonzero()[:, 0], torch.tensor([self.starts.numel()])])

    @cached_property
    def offsets(self) -> Tensor:
        """`host_offsets` as int32 on the device."""
        return send(self.host_offsets.int(), self.device)

    @cached_property
    def packed(self) -> bool:
        """Whether some row holds more than one document."""
        return len(self.host_offsets) - 1 > self.rows

    @cached_property
    def longest(self) -> int:
        return int(self.host_offsets.diff().max())

    @cached_property
    def positions(self) -> Tensor:
        """[rows, length] int64 on the device: each token's position inside its document."""
        index = torch.arange(self.length)
        return send(index - (index * self.starts).cummax(1).values, self.device)
