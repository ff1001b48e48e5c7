"""Stretches of any number of shards, seen as one long stream of tokens."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from primus_hybrid.data.memo import digest
from primus_hybrid.data.shards import Shard
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError

TRAINING, VALIDATION = 0, 1


class ShardSpan(NamedTuple):
    shard: Shard
    tokens: range
    documents: int
    documents_before: int
    """Those of the source's earlier shards, whichever share they belong to."""


def check_ids(shard: Shard, first: int, tokens: np.ndarray, tokenizer: Tokenizer) -> None:
    invalid = (tokens < 0) | (tokens >= tokenizer.vocab_size)
    if invalid.any():
        at = int(invalid.argmax())
        raise UserError(
            f"{shard.prefix}.bin, document {shard.open().document_at(first + at)}: token id {tokens[at]} is beyond the "
            f"{tokenizer.vocab_size} ids of tokenizer {tokenizer.name}. Set tokenizer_model to the one that made this "
            "file."
        )


class TokenStream:
    """One share of a source. A shard is opened when it is first read."""

    def __init__(self, shards: Sequence[Shard], share: int, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.spans, before = tokenizer, list[ShardSpan](), 0
        for shard in shards:
            for (document, token), (last_document, last_token) in (cuts[share : share + 2] for cuts in shard.cuts):
                if last_token > token:
                    self.spans.append(ShardSpan(shard, range(token, last_token), last_document - document, before))
            before += shard.documents
        self._starts = [0, *accumulate(len(span.tokens) for span in self.spans)]
        self.num_tokens = self._starts[-1]
        self.num_documents = sum(span.documents for span in self.spans)
        self.has_conversations = any(span.shard.sidecar.get("conversations") for span in self.spans)
        self.is_in_bucket = any(span.shard.is_in_bucket for span in self.spans)
        self.fingerprint, self.identity = self._joined("fingerprint"), self._joined("identity")

    def _joined(self, kind: str) -> str:
        parts = [(getattr(span.shard, kind), span.tokens.start, span.tokens.stop) for span in self.spans]
        if len(parts) == 1 and self.num_documents == self.spans[0].shard.documents:
            return parts[0][0]
        return digest(parts)[:16]

    def _within_shards(self, first: int, count: int) -> Iterator[tuple[ShardSpan, int, int]]:
        while count:
            at = bisect_right(self._starts, first) - 1
            length = min(count, self._starts[at + 1] - first)
            yield self.spans[at], self.spans[at].tokens[first - self._starts[at]], length
            first, count = first + length, count - length

    def read(self, first: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Tokens `first` to `first + count`, and for each whether it starts a document, a shard at a time."""
        for span, position, length in self._within_shards(first, count):
            reader, starts = span.shard.open(), np.zeros(length, dtype=bool)
            tokens = reader.tokens(position, length)
            check_ids(span.shard, position, tokens, self.tokenizer)
            starts[[start - position for start in reader.document_starts(position, length)]] = True
            yield tokens, starts

    def documents(self, first: int, count: int) -> Iterator[tuple[ShardSpan, int]]:
        """Each document that these tokens touch, with its number in its shard, from 1."""
        for span, position, length in self._within_shards(first, count):
            reader = span.shard.open()
            for start in sorted({position, *reader.document_starts(position, length)}):
                yield span, reader.document_at(start)
