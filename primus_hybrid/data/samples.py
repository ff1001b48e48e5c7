"""The samples of a run. Sample i depends on the data, the seed, the sequence length and i, and on nothing else."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from primus_hybrid.data.ahead import ReadAhead
from primus_hybrid.data.chat.packing import PADDING, TEXT, UNSCORED, Packing
from primus_hybrid.data.doubts import Doubt
from primus_hybrid.data.order import hash_integers, interleave, permute
from primus_hybrid.data.sources import DocumentLocation, OpenSource
from primus_hybrid.data.stream import TokenStream
from primus_hybrid.errors import UserError


@dataclass(frozen=True)
class SampleOrigin:
    """Where a sample comes from."""

    source: str
    documents: list[DocumentLocation]
    """Empty for synthetic tokens."""
    is_padded: bool = False
    """Whether padding follows the documents."""


class Rows(NamedTuple):
    """A batch of samples. Each array is [rows, seq_length + 1], or [seq_length + 1] for one sample."""

    tokens: np.ndarray
    starts: np.ndarray
    """Whether a token is its document's first."""
    kinds: np.ndarray
    """Each token's kind, such as `TEXT`, `UNSCORED` or `PADDING` of `chat/packing.py`. Plain text is all `TEXT`."""

    @classmethod
    def of_text(cls, tokens: np.ndarray, starts: np.ndarray) -> "Rows":
        return cls(tokens, starts, np.full(tokens.shape, TEXT, np.int8))

    @property
    def scored(self) -> np.ndarray:
        """The loss mask."""
        return self.kinds > UNSCORED

    @property
    def padding(self) -> np.ndarray:
        """The tokens that only fill the row, behind its last conversation."""
        return self.kinds == PADDING

    @property
    def targets_are_text(self) -> np.ndarray:
        """[rows, seq_length]: the targets whose bytes count in bits per byte."""
        return self.kinds[:, 1:] == TEXT

    def with_prompts(self) -> "Rows":
        """A copy in which a conversation's prompts carry loss like its replies. Padding still does not."""
        before_a_reply = np.logical_or.accumulate(self.scored[:, ::-1], axis=1)[:, ::-1]
        before_a_reply[:, 0] = False
        return self._replace(kinds=np.where(before_a_reply & ~self.scored, TEXT, self.kinds))

    def part(self, index: slice | tuple[slice, slice]) -> "Rows":
        return Rows(*(array[index] for array in self))


class Samples(ABC):
    """An endless sequence of samples of `seq_length + 1` tokens: the inputs and, shifted by one, the targets."""

    seq_length: int
    samples_per_pass: int
    num_tokens: int | None
    fingerprint: str
    is_in_bucket = False

    def read(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens (int64) and whether each is its document's first (bool), both [count, seq_length + 1]."""
        tokens = np.empty((count, self.seq_length + 1), dtype=np.int64)
        starts = np.empty(tokens.shape, dtype=bool)
        for row in range(count):
            tokens[row], starts[row] = self.sample(int(first) + row)
        return tokens, starts

    @abstractmethod
    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """One row of `read`."""

    def row(self, index: int) -> Rows:
        """The sample with the kinds of its tokens."""
        return Rows.of_text(*self.sample(index))

    def rows(self, first: int, count: int) -> Rows:
        """`count` samples from index `first` on, with the kinds of their tokens."""
        if self.is_in_bucket:
            rows = self._ahead.rows(int(first), count)
        else:
            rows = [self.row(int(first) + offset) for offset in range(count)]
        return Rows(*map(np.stack, zip(*rows, strict=True)))

    @cached_property
    def _ahead(self) -> ReadAhead[Rows]:
        return ReadAhead(self.row)

    def place(self, index: int) -> SampleOrigin:
        """The source and the documents that the sample comes from."""
        return SampleOrigin("synthetic tokens", [])


class PackedSamples(Samples):
    """Windows over a source's documents, which lie end to end and wrap around.

    Each pass (epoch) cuts the windows at a new offset and visits them in a new order.
    """

    def __init__(self, source: OpenSource, stream: TokenStream, seq_length: int, seed: int, shuffle: bool) -> None:
        self.source, self.stream, self._seed, self._shuffle = source, stream, seed, shuffle
        self.seq_length = seq_length
        self.samples_per_pass = max(1, (stream.num_tokens - 1) // seq_length)
        self.num_tokens = stream.num_tokens
        self.fingerprint = stream.fingerprint
        self.is_in_bucket = stream.is_in_bucket

    def _spans(self, index: int) -> Iterator[tuple[int, int]]:
        """The sample's tokens as (position, count) in the stream. There are several if it wraps around."""
        pass_number, window = divmod(index, self.samples_per_pass)
        position = window * self.seq_length
        if self._shuffle:
            key = hash_integers(self._seed, pass_number)
            position = key + permute(window, self.samples_per_pass, key) * self.seq_length
        missing = self.seq_length + 1
        while missing:
            position %= self.stream.num_tokens
            count = min(missing, self.stream.num_tokens - position)
            yield position, count
            position, missing = position + count, missing - count

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        parts = [part for span in self._spans(index) for part in self.stream.read(*span)]
        tokens, starts = zip(*parts, strict=True)
        return np.concatenate(tokens), np.concatenate(starts)

    def place(self, index: int) -> SampleOrigin:
        touched = (found for span in self._spans(index) for found in self.stream.documents(*span))
        return SampleOrigin(str(self.source.spec), [self.source.document(*found) for found in touched])

    def epochs(self, samples: int) -> float:
        return samples * self.seq_length / self.stream.num_tokens

    def report_packing(self, role: str = "") -> None:
        """Says how conversations fill the samples. Plain text fills them all."""

    def too_long(self) -> list[Doubt]:
        """A doubt if many conversations do not fit a sample."""
        return []


class ConversationSamples(PackedSamples):
    """Whole conversations, packed once. Each pass visits the samples in a new order."""

    def __init__(self, source: OpenSource, stream: TokenStream, seq_length: int, seed: int, shuffle: bool) -> None:
        super().__init__(source, stream, seq_length, seed, shuffle)
        self._packing = packing = Packing(stream, seq_length + 1, source.drops_long, seed if shuffle else None)
        self.samples_per_pass = packing.samples
        if not packing.samples:
            raise UserError(
                f"All {packing.dropped:,} conversations of {source.spec} are dropped, as too long for a seq_length "
                f"of {seq_length:,}. One of {packing.longest - 1:,} holds them all."
            )

    def _packed(self, index: int) -> int:
        pass_number, sample = divmod(index, self.samples_per_pass)
        key = hash_integers(self._seed, pass_number)
        return permute(sample, self.samples_per_pass, key) if self._shuffle else sample

    def row(self, index: int) -> Rows:
        return Rows(*self._packing.read(self._packed(index)))

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.row(index)[:2]

    def place(self, index: int) -> SampleOrigin:
        items = self._packing.items(self._packed(index))
        documents = [self.source.document(item.span, item.document + 1) for item in items]
        is_padded = sum(item.tokens for item in items) <= self.seq_length
        return SampleOrigin(str(self.source.spec), documents, is_padded)

    def epochs(self, samples: int) -> float:
        return samples / self.samples_per_pass

    def report_packing(self, role: str = "") -> None:
        self._packing.report(f"{self.source.spec}{role}")

    def too_long(self) -> list[Doubt]:
        return self._packing.doubts(str(self.source.spec))


class BlendedSamples(Samples):
    """Sources interleaved by weight. Each goes through its own passes at its own pace."""

    def __init__(self, sources: Sequence[PackedSamples], first: int = 0, offsets: Sequence[int] = ()) -> None:
        """The blend begins at sample `first` of its run, and each source at its own sample in `offsets`."""
        self.sources, self.first, self.offsets = sources, first, offsets or [0] * len(sources)
        sizes = [source.source.spec.weight or Fraction(source.samples_per_pass) for source in sources]
        total = sum(sizes)
        shares = [size / total for size in sizes]
        scale = math.lcm(*(share.denominator for share in shares))
        self.weights = [int(share * scale) for share in shares]
        self.cumulative_weights = [0, *accumulate(self.weights)]
        self.seq_length = sources[0].seq_length
        self.samples_per_pass = sum(source.samples_per_pass for source in sources)
        self.num_tokens = sum(source.stream.num_tokens for source in sources)
        self.is_in_bucket = any(source.is_in_bucket for source in sources)
        given_weights = self.cumulative_weights if sources[0].source.spec.weight else []
        blended = f"{hash_integers(*given_weights, *(source.fingerprint for source in sources)):016x}"
        self.fingerprint = sources[0].fingerprint if len(sources) == 1 else blended

    def _source_of(self, index: int) -> tuple[PackedSamples, int]:
        source, position = interleave(index - self.first, self.cumulative_weights)
        return self.sources[source], self.offsets[source] + position

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        source, position = self._source_of(index)
        return source.sample(position)

    def row(self, index: int) -> Rows:
        source, position = self._source_of(index)
        return source.row(position)

    def place(self, index: int) -> SampleOrigin:
        source, position = self._source_of(index)
        return source.place(position)


class StagedSamples(Samples):
    """Blends that take over from each other, each at its `first`."""

    def __init__(self, blends: Sequence[BlendedSamples], fingerprint: str) -> None:
        self.blends, self.fingerprint = blends, fingerprint
        self.seq_length, self.num_tokens = blends[0].seq_length, blends[0].num_tokens
        self.samples_per_pass = blends[0].samples_per_pass
        self.is_in_bucket = any(blend.is_in_bucket for blend in blends)

    def _blend_of(self, index: int) -> BlendedSamples:
        return self.blends[bisect_right(self.blends, index, lo=1, key=lambda blend: blend.first) - 1]

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._blend_of(index).sample(index)

    def row(self, index: int) -> Rows:
        return self._blend_of(index).row(index)

    def place(self, index: int) -> SampleOrigin:
        return self._blend_of(index).place(index)


def packed(
    sources: Sequence[OpenSource],
    share: int,
    seq_length: int,
    seed: int,
    *,
    shuffle: bool = True,
    numbers: Sequence[int] = (),
) -> list[PackedSamples]:
    """The samples of each source, from its stream number `share` (training or validation).

    A source's number seeds its shuffle. That is its index in the blend, unless `numbers` gives another.
    """
    samples = []
    for source, number in zip(sources, numbers or range(len(sources)), strict=True):
        kind = ConversationSamples if source.streams[share].has_conversations else PackedSamples
        samples.append(kind(source, source.streams[share], seq_length, hash_integers(seed, number), shuffle))
    return samples


class SyntheticSamples(Samples):
    """Documents that mostly count upwards through a few ids, so that the loss falls within tens of steps."""

    ALPHABET = 64
    DOCUMENTS_PER_SAMPLE = 3
    JUMP_PROBABILITY = 0.1

    def __init__(self, vocab_size: int, seq_length: int, seed: int) -> None:
        # Spread over the vocabulary, so that every tensor-parallel shard of the embedding is used.
        self._ids = np.linspace(0, vocab_size - 1, min(self.ALPHABET, vocab_size)).astype(np.int64)
        self._seed = seed
        self.seq_length = seq_length
        self.samples_per_pass = 2**40
        self.num_tokens = None
        self.fingerprint = f"synthetic-{vocab_size}"

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(hash_integers(self._seed, index))
        length, alphabet = self.seq_length + 1, len(self._ids)
        starts = np.zeros(length, dtype=bool)
        starts[[0, *random.integers(length, size=self.DOCUMENTS_PER_SAMPLE - 1)]] = True
        jumps = starts | (random.random(length) < self.JUMP_PROBABILITY)
        steps = np.where(jumps, random.integers(alphabet, size=length), 1)
        return self._ids[np.cumsum(steps) % alphabet], starts
