"""Whole conversations in samples of one length.

In a shard, a conversation is a document whose first sequence is empty. The sequences after that one alternate between
those without loss and the replies, so that the loss mask needs no file of its own.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from primus_hybrid import log
from primus_hybrid.data.doubts import Doubt
from primus_hybrid.data.stream import ShardSpan, TokenStream, check_ids

PADDING, UNSCORED, TEXT, TURN_END = -1, 0, 1, 2
"""The kinds of token. The last two carry loss, and `TURN_END` stands for no text."""
MOST_TOO_LONG = 0.1
"""The share of conversations that may be longer than a sample unless the user says what is to become of them."""


class Item(NamedTuple):
    """What goes into a sample whole: a conversation, as much of one as fits, or a stretch of a plain document."""

    span: ShardSpan
    document: int
    """In its shard, from 0."""
    skipped: int
    """The document's tokens before it."""
    tokens: int


def best_fit(sizes: Iterable[int], capacity: int) -> Iterator[int]:
    """The bin of each size, in turn: the fullest that has room for it, or else a new one."""
    rooms: list[int] = []
    having: dict[int, list[int]] = defaultdict(list)
    bins = 0
    for size in sizes:
        at = bisect_left(rooms, size)
        if at == len(rooms):
            room, chosen, bins = capacity, bins, bins + 1
        else:
            room = rooms[at]
            chosen = having[room].pop()
            if not having[room]:
                del rooms[at]
        if not having[room - size]:
            insort(rooms, room - size)
        having[room - size].append(chosen)
        yield chosen


class Packing:
    """Which conversations share a sample. Without a seed, they are taken in the order of their files."""

    def __init__(self, stream: TokenStream, length: int, drops_long: bool, seed: int | None) -> None:
        """A sample holds `length` tokens."""
        self.stream, self.length = stream, length
        self.conversations = self.cut = self.dropped = self.longest = 0
        items = np.concatenate([self._items(at, span, drops_long) for at, span in enumerate(stream.spans)])
        if seed is not None:
            # Unlike `default_rng`, this generator gives the same order in every version of NumPy.
            items = items[np.random.RandomState(seed % 2**32).permutation(len(items))]
        samples = np.fromiter(best_fit(items[:, 3].tolist(), length), np.int64, len(items))
        self._table = items[np.argsort(samples, kind="stable")]
        self._firsts = np.concatenate([[0], np.bincount(samples).cumsum()])
        self.samples, self.tokens = len(self._firsts) - 1, int(items[:, 3].sum())

    def _items(self, at: int, span: ShardSpan, drops_long: bool) -> np.ndarray:
        """One row for each `Item`, with the span's number."""
        starts, sizes, prompts = span.shard.open().document_table()
        is_own = (starts >= span.tokens.start) & (starts < span.tokens.stop)
        is_conversation = is_own & (prompts >= 0)
        is_long = is_conversation & (sizes > self.length)
        is_dropped = is_long & (drops_long | (prompts >= self.length))
        self.conversations += int(is_conversation.sum())
        self.cut += int((is_long & ~is_dropped).sum())
        self.dropped += int(is_dropped.sum())
        self.longest = max(self.longest, int(sizes[is_conversation].max(initial=0)))
        # A plain document goes on in further items, each of which begins with the last token of the one before.
        counts = np.where(is_conversation, ~is_dropped, is_own * -((1 - sizes) // (self.length - 1)).clip(max=0))
        documents = np.repeat(np.arange(len(starts)), counts)
        skipped = (np.arange(len(documents)) - (counts.cumsum() - counts)[documents]) * (self.length - 1)
        tokens = np.minimum(sizes[documents] - skipped, self.length)
        return np.stack([np.full(len(documents), at), documents, skipped, tokens], 1)

    def items(self, sample: int) -> list[Item]:
        rows = self._table[self._firsts[sample] : self._firsts[sample + 1]].tolist()
        return [Item(self.stream.spans[at], *rest) for at, *rest in rows]

    def read(self, sample: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Tokens, starts and kinds. The padding is one more document, of end tokens."""
        tokenizer, filled = self.stream.tokenizer, 0
        tokens = np.full(self.length, tokenizer.eod, np.int64)
        starts, kinds = np.zeros(self.length, bool), np.full(self.length, PADDING, np.int8)
        for span, document, skipped, count in self.items(sample):
            reader, own = span.shard.open(), slice(filled, filled + count)
            first = reader.document_start(document) + skipped
            tokens[own] = reader.tokens(first, count)
            check_ids(span.shard, first, tokens[own], tokenizer)
            kinds[own] = TEXT
            stretches = reader.stretches(document)
            if stretches is not None:
                kinds[own] = np.repeat(np.resize([UNSCORED, TEXT], len(stretches)), stretches)[:count]
                for last in (filled + end - 1 for end in stretches.cumsum()[1::2] if end <= count):
                    if kinds[last] and tokenizer.is_added(int(tokens[last])):
                        kinds[last] = TURN_END
            starts[filled], kinds[filled], filled = True, UNSCORED, filled + count
        starts[filled : filled + 1] = True
        return tokens, starts, kinds

    def doubts(self, name: str) -> list[Doubt]:
        too_long = self.cut + self.dropped
        if too_long <= MOST_TOO_LONG * self.conversations:
            return []
        finding = (
            f"{name}: {too_long:,} of {self.conversations:,} conversations are longer than a sample, so the model "
            "would not learn how they end."
        )
        remedy = f"A seq_length of {self.longest - 1:,} holds them all. Or give long_conversations=cut or drop."
        return [Doubt(finding, remedy)]

    def report(self, name: str) -> None:
        full = f"{self.tokens / (self.samples * self.length):.1%}"
        log.note(f"{name}: conversations: {self.conversations:,}; samples: {self.samples:,}, which are {full} full.")
        counts = [f"{count:,} {fate}" for count, fate in ((self.cut, "cut"), (self.dropped, "dropped")) if count]
        if counts:
            log.warn(
                f"{name}: conversations that are longer than a sample: {' and '.join(counts)}, of "
                f"{self.conversations:,}. A seq_length of {self.longest - 1:,} holds them all."
            )
