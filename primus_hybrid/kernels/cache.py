"""What the mixers keep of the tokens that a batch of rows has read: recurrent states, and attention's KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.compat.pinned import send
from primus_hybrid.kernels.documents import Documents


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


@dataclass
class State:
    """[B, ...], of one size however many tokens a row has read."""

    values: Tensor

    def bytes_per_row(self, tokens: int) -> int:
        return self.values[0].nbytes


@dataclass
class KVCache:
    """Keys or values [B, groups, slots, D]. A token's slot is its position modulo `max_slots`. They grow with need."""

    values: Tensor
    window: int
    max_slots: int

    def bytes_per_row(self, tokens: int) -> int:
        return self.values[0, :, 0].nbytes * min(tokens, self.window or tokens)

    def extended(self, x: Tensor, step: "Continuation") -> Tensor:
        """Adds the real tokens of x [B, S, groups, D], and gives the slots that are in use."""
        used, slots = min(step.longest_row, self.max_slots), self.values.shape[2]
        if used > slots:
            self.values = F.pad(self.values, (0, 0, 0, min(_next_power_of_two(used), self.max_slots) - slots))
        rows, columns, positions = step.real_tokens
        real = x.flatten(0, 1) if step.is_real is None else x[rows, columns]
        self.values[rows, :, positions % self.max_slots if self.window else positions] = real
        return self.values[:, :, :used]


class Cache:
    """It serves the mixers in the order in which they ask, which is the same in every pass."""

    def __init__(self, rows: int, most_tokens: int, most_at_once: int, device: torch.device) -> None:
        """A row will read up to `most_tokens` tokens, and up to `most_at_once` in one pass."""
        self.most_tokens, self.most_at_once, self.device = most_tokens, most_at_once, device
        self.lengths = torch.zeros(rows, dtype=torch.int64)
        """[B] on the host: the tokens that each row has read."""
        self.entries: list[State | KVCache] = []

    def slots(self, window: int) -> int:
        """The most of a KV cache. A pass's first query must still find its window after the pass has written keys."""
        return min(window + self.most_at_once - 1, self.most_tokens) if window else self.most_tokens

    def extend(self, counts: Sequence[int], length: int) -> "Continuation":
        """The documents of the next pass. Each row has `length` tokens, of which the first `counts` are real."""
        before, self.lengths = self.lengths, self.lengths + torch.tensor(counts)
        if max(counts) > self.most_at_once or self.lengths.max() > self.most_tokens:
            raise ValueError(f"The cache is for {self.most_tokens} tokens a row, and {self.most_at_once} at once.")
        starts = Documents.whole_rows(len(counts), length, self.device).starts
        return Continuation(starts, self.device, self, before, self.lengths)

    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows."""
        chosen = torch.tensor(rows)
        self.lengths, chosen = self.lengths[chosen], send(chosen, self.device)
        for entry in self.entries:
            entry.values = entry.values[chosen]

    def bytes_per_row(self, tokens: int) -> int:
        """What a row of so many tokens needs. It is known after the first pass."""
        return sum(entry.bytes_per_row(tokens) for entry in self.entries)


@dataclass(eq=False)
class Continuation(Documents):
    """Further tokens of the rows of a cache. Each row is one document, padded on the right."""

    cache: Cache
    before: Tensor
    after: Tensor
    """[B] on the host, like `before`: the tokens that each row has read by the end of this pass."""
    _served: int = 0
    _step_masks: dict[int, Tensor | None] = field(default_factory=dict)

    @cached_property
    def host_positions(self) -> Tensor:
        """Padding repeats the position of its row's last token."""
        positions = self.before[:, None] + torch.arange(self.length)
        return positions.minimum(self.last_positions_on_host)

    @cached_property
    def last_positions_on_host(self) -> Tensor:
        return (self.after[:, None] - 1).clamp(min=0)

    @cached_property
    def last_positions(self) -> Tensor:
        """[B, 1] on the device."""
        return send(self.last_positions_on_host, self.device)

    @cached_property
    def longest_row(self) -> int:
        return max(int(self.after.max()), 1)

    @property
    def position_limit(self) -> int:
        """It seldom changes, because RoPE makes a table for each."""
        return _next_power_of_two(max(self.longest_row, 1024))

    @cached_property
    def counts(self) -> Tensor:
        """[B, 1] on the device: the real tokens of each row."""
        return send((self.after - self.before)[:, None], self.device)

    @cached_property
    def _host_is_real(self) -> Tensor:
        return torch.arange(self.length) < (self.after - self.before)[:, None]

    @cached_property
    def is_real(self) -> Tensor | None:
        """[B, S] on the device. None if there is no padding."""
        return None if self._host_is_real.all() else send(self._host_is_real, self.device)

    @cached_property
    def real_tokens(self) -> tuple[Tensor, ...]:
        """The row, the column and the position of each, on the device."""
        rows, columns = self._host_is_real.nonzero().unbind(1)
        return send(torch.stack([rows, columns, self.before[rows] + columns]), self.device).unbind()

    def _next_entry[Entry: State | KVCache](self, make: Callable[[], Entry]) -> Entry:
        if self._served == len(self.cache.entries):
            self.cache.entries.append(make())
        self._served += 1
        return cast(Entry, self.cache.entries[self._served - 1])

    def state(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The next state [B, *shape], to be updated in place. It begins as zeros."""
        return self._next_entry(lambda: State(torch.zeros(self.rows, *shape, dtype=dtype, device=self.device))).values

    def kv_cache(self, like: Tensor, window: int) -> KVCache:
        """The next KV cache, for tokens such as `like` [B, S, groups, D]."""
        shape, most = (len(like), like.shape[2], 1, like.shape[3]), self.cache.slots(window)
        return self._next_entry(lambda: KVCache(like.new_zeros(shape), window, most))

    def visible(self, positions: Tensor, window: int) -> Tensor:
        """[B, 1, queries, slots in use]: which slots of a KV cache the queries at `positions` [B, queries] see."""
        most, last = self.cache.slots(window), self.last_positions
        slots = torch.arange(min(self.longest_row, most), device=self.device)
        # The position of the token in each slot. It is negative where the row has not reached that slot.
        held, positions = (last - (last - slots) % most)[:, None, None], positions[:, None, :, None]
        return (held <= positions) & (held >= ((positions - window + 1).clamp(min=0) if window else 0))

    def step_mask(self, window: int) -> Tensor | None:
        """`visible` for a pass of one token a row, made once for all layers. None if every slot is seen."""
        if window not in self._step_masks:
            sees_all = not window and int(self.after.min()) == self.longest_row
            self._step_masks[window] = None if sees_all else self.visible(self.positions, window)
        return self._step_masks[window]
