"""Where documents begin in a micro-batch."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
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
    padding: Tensor | None = field(default=None, kw_only=True)
    """[rows, length] bool on the device: the positions that only fill a row. None if there are none."""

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

    @property
    def position_limit(self) -> int:
        """Every position is below it."""
        return self.length

    @cached_property
    def host_positions(self) -> Tensor:
        """[rows, length] int64: each token's position inside its document."""
        index = torch.arange(self.length)
        return index - (index * self.starts).cummax(1).values

    @cached_property
    def positions(self) -> Tensor:
        """`host_positions` on the device."""
        return send(self.host_positions, self.device)

    @cached_property
    def _chunk_edges(self) -> dict[int, Tensor]:
        return {}

    def chunk_edges(self, size: int) -> Tensor:
        """[chunks + 1] int64 on the device: `host_offsets`, with each document cut after every `size` tokens."""
        if size not in self._chunk_edges:
            begins = (self.host_positions.flatten() % size == 0).nonzero()[:, 0]
            self._chunk_edges[size] = send(torch.cat([begins, self.host_offsets[-1:]]), self.device)
        return self._chunk_edges[size]

    def positions_in_share(self, rank: int, ranks: int) -> "Documents":
        """One rank's tokens for RoPE, which needs their positions in the whole documents."""
        share = Documents(self.share(rank, ranks).starts, self.device)
        vars(share)["positions"] = self.positions.view(ranks, 1, -1)[rank].clone()
        return share

    def beginning_of(self, token: int) -> int:
        """Where the document of this token begins. Both count in the flattened batch."""
        return int(self.host_offsets[torch.searchsorted(self.host_offsets, token, right=True) - 1])

    @cached_property
    def _parts(self) -> dict[tuple[int, int, int], "DocumentSlice"]:
        return {}

    def part(self, first: int, stop: int, margin: int = 0) -> "DocumentSlice":
        """These tokens of the flattened batch as one row, between `margin` more that begin no document."""
        if (first, stop, margin) not in self._parts:

            def cut(marks: Tensor) -> Tensor:
                return F.pad(marks.flatten()[max(first, 0) : stop], (margin + max(-first, 0), margin))[None]

            starts = cut(self.starts)
            starts[0, 0] = True
            padding = None if self.padding is None else cut(self.padding)
            whole = Documents(self.starts, self.device)  # A copy, so that no cycle keeps the device's tensors alive.
            self._parts[first, stop, margin] = DocumentSlice(starts, self.device, whole, first, padding=padding)
        return self._parts[first, stop, margin]

    def share(self, rank: int, ranks: int) -> "DocumentSlice":
        tokens = self.starts.numel() // ranks
        return self.part(rank * tokens, (rank + 1) * tokens)


@dataclass(eq=False)
class DocumentSlice(Documents):
    """A run of another batch's tokens. Its first document may have begun earlier, and its last may go on."""

    whole: Documents
    first: int

    @cached_property
    def packed(self) -> bool:
        """Always, so that every rank and step takes the kernels that were checked."""
        return True

    @cached_property
    def open_ends(self) -> Tensor:
        """[2, length] bool on the device: whether a token's document began earlier, and whether it is the last."""
        begun = self.whole.starts.flatten()[self.first : self.first + self.length].cumsum(0)
        return send(torch.stack([begun == 0, begun == begun[-1]]), self.device)
