"""Attention among more context-parallel ranks than its heads can be shared out to.

The ranks form `head_ranks` sets by heads. Each rank of a set gets those heads' keys and values at every token, and two
blocks of their queries: an early and a late one, so that all do the same work on one long document.
"""

from collections.abc import Callable

import torch
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from primus_hybrid.kernels import Documents

Attend = Callable[[Tensor, Tensor, Tensor, Documents], Tensor]


class QueryBlocks:
    """Every rank's tokens are two halves, and a block is `head_ranks` halves in a row."""

    def __init__(self, group: ProcessGroup, head_ranks: int, tokens: int) -> None:
        self.group, self.head_ranks, self.tokens = group, head_ranks, tokens
        self.halves = [tokens // 2, tokens - tokens // 2]
        self.turns = group.size() // head_ranks
        """Ranks that have the same heads."""
        rank, turn = group.rank(), group.rank() // head_ranks
        self.blocks = [(self._edge(block), self._edge(block + 1)) for block in (turn, 2 * self.turns - 1 - turn)]
        self.own_order = sorted(range(2), key=lambda half: self._turn_of(2 * rank + half))
        self.sent = [self._count(rank, other) for other in range(group.size())]
        self.received = [self._count(other, rank) for other in range(group.size())]
        self.together = self._turn_of(2 * rank) == self._turn_of(2 * rank + 1)
        """Whether both of this rank's halves go to the same ranks."""

    def _edge(self, block: int) -> int:
        ranks, half = divmod(block * self.head_ranks, 2)
        return ranks * self.tokens + half * self.halves[0]

    def _turn_of(self, half: int) -> int:
        block = half // self.head_ranks
        return min(block, 2 * self.turns - 1 - block)

    def _count(self, source: int, target: int) -> int:
        """Queries that one rank sends to another."""
        turn = target // self.head_ranks
        return sum(size for half, size in enumerate(self.halves) if self._turn_of(2 * source + half) == turn)

    def _by_set(self, x: Tensor) -> Tensor:
        """[tokens, heads, channels] to [sets, tokens, a set's heads, channels]."""
        return x.unflatten(1, (self.head_ranks, -1)).transpose(0, 1)

    def _all_tokens(self, x: Tensor) -> Tensor:
        copies = self._by_set(x).expand(self.turns, -1, -1, -1, -1)
        return all_to_all(self.group, copies.flatten(0, 2))[None]

    def _to_blocks(self, q: Tensor) -> Tensor:
        halves = q.split(self.halves)
        parts = [q] if self.together else [halves[half] for half in self.own_order]
        outgoing = torch.cat([self._by_set(part).flatten(0, 1) for part in parts])
        return all_to_all(self.group, outgoing, self.received, self.sent)[None]

    def _from_blocks(self, out: Tensor) -> Tensor:
        back = all_to_all(self.group, out.squeeze(0), self.sent, self.received)
        sizes = [self.tokens] if self.together else [self.halves[half] for half in self.own_order]
        parts = back.split([size * self.head_ranks for size in sizes])
        by_token = [part.unflatten(0, (self.head_ranks, -1)).transpose(0, 1) for part in parts]
        return torch.cat(by_token[::-1] if self.own_order[0] else by_token).flatten(1)

    def attend(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int) -> Tensor:
        """From this rank's [1, tokens, heads, channels] to [tokens, 1, channels]. `documents` are the whole batch's."""
        k, v = self._all_tokens(k.squeeze(0)), self._all_tokens(v.squeeze(0))
        queries = self._to_blocks(q.squeeze(0)).split([stop - first for first, stop in self.blocks], 1)
        results = []
        for block, (first, stop) in zip(queries, self.blocks, strict=True):
            seen = max(documents.beginning_of(first), first - window + 1 if window else 0)
            results.append(attend(block, k[:, seen:stop], v[:, seen:stop], documents.part(seen, stop)))
        return self._from_blocks(torch.cat(results, 1))[:, None]
