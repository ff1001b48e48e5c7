"""The samples of a run. Sample i depends on the data, the seed, the sequence length and i, and on nothing else."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import numpy as np

from primus_hybrid.data.cache import PYDOC, prepared_prefix
from primus_hybrid.data.indexed import as_prefix, with_suffix
from primus_hybrid.data.order import hash_integers, interleave, permute
from primus_hybrid.data.stream import TokenStream
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError


@dataclass(frozen=True)
class Place:
    """Where a sample comes from."""

    source: str
    documents: list[int]
    """The number of each of its documents in the source, from 1. Empty for synthetic tokens."""


class Samples(ABC):
    """An endless sequence of samples of `seq_length + 1` tokens: the inputs and, shifted by one, the targets."""

    seq_length: int
    samples_per_pass: int
    num_tokens: int | None
    fingerprint: str
    description: str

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

    def place(self, index: int) -> Place:
        return Place(self.description, [])


class PackedSamples(Samples):
    """Windows of a ring of documents. Each pass cuts the ring at new places and visits the windows in a new order."""

    def __init__(self, stream: TokenStream, name: str, seq_length: int, seed: int, shuffle: bool) -> None:
        self._stream, self._seed, self._shuffle, self._name = stream, seed, shuffle, name
        self.seq_length = seq_length
        self.samples_per_pass = max(1, (stream.num_tokens - 1) // seq_length)
        self.num_tokens = stream.num_tokens
        self.fingerprint = stream.fingerprint
        self.description = f"{name} ({stream.num_tokens:,} tokens in {stream.num_documents:,} documents)"

    def _spans(self, index: int) -> Iterator[tuple[int, int]]:
        pass_number, window = divmod(index, self.samples_per_pass)
        position = window * self.seq_length
        if self._shuffle:
            key = hash_integers(self._seed, pass_number)
            position = key + permute(window, self.samples_per_pass, key) * self.seq_length
        missing = self.seq_length + 1
        while missing:
            position %= self._stream.num_tokens
            count = min(missing, self._stream.num_tokens - position)
            yield position, count
            position, missing = position + count, missing - count

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, starts = zip(*(self._stream.read(*span) for span in self._spans(index)), strict=True)
        return np.concatenate(tokens), np.concatenate(starts)

    def place(self, index: int) -> Place:
        positions: list[int] = []
        for first, count in self._spans(index):
            positions += sorted({*[first] * (not positions), *self._stream.document_starts(first, count)})
        return Place(self._name, [self._stream.document_at(position) for position in positions])


class BlendedSamples(Samples):
    """Sources interleaved by weight. Each goes through its own passes at its own pace."""

    def __init__(self, sources: Sequence[Samples], weights: Sequence[Fraction] | None) -> None:
        shares = weights or [Fraction(source.samples_per_pass) for source in sources]
        shares = [share / sum(shares) for share in shares]
        scale = math.lcm(*(share.denominator for share in shares))
        self._cumulative_weights = [0, *accumulate(int(share * scale) for share in shares)]
        self._sources = sources
        self.seq_length = sources[0].seq_length
        self.samples_per_pass = sum(source.samples_per_pass for source in sources)
        self.num_tokens = sum(source.num_tokens or 0 for source in sources)
        stated_weights = self._cumulative_weights if weights else []
        self.fingerprint = f"{hash_integers(*stated_weights, *(source.fingerprint for source in sources)):016x}"
        self.description = " + ".join(
            f"{float(share):.1%} {source.description}" for share, source in zip(shares, sources, strict=True)
        )

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        source, position = interleave(index, self._cumulative_weights)
        return self._sources[source].sample(position)

    def place(self, index: int) -> Place:
        source, position = interleave(index, self._cumulative_weights)
        return self._sources[source].place(position)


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
        self.description = "synthetic tokens"

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(hash_integers(self._seed, index))
        length, alphabet = self.seq_length + 1, len(self._ids)
        starts = np.zeros(length, dtype=bool)
        starts[[0, *random.integers(length, size=self.DOCUMENTS_PER_SAMPLE - 1)]] = True
        jumps = starts | (random.random(length) < self.JUMP_PROBABILITY)
        steps = np.where(jumps, random.integers(alphabet, size=length), 1)
        return self._ids[np.cumsum(steps) % alphabet], starts


def synthetic_samples(vocab_size: int, seq_length: int, seed: int) -> Samples:
    return SyntheticSamples(vocab_size, seq_length, seed)


def open_samples(
    paths: Sequence[str],
    tokenizer: Tokenizer,
    *,
    seq_length: int,
    seed: int,
    shuffle: bool = True,
    text_field: str = "text",
    cache_dir: Path | None = None,
) -> Samples:
    """Opens `PATH...` or `WEIGHT PATH WEIGHT PATH...`. Without weights, each source counts by its size.

    A path is the prefix of indexed data, or a corpus that is prepared on first use.
    """
    names, weights = parse_blend([str(path) for path in paths])
    sources = []
    for number, name in enumerate(names):
        prefix = _indexed_prefix(name) or prepared_prefix(name, tokenizer, text_field, cache_dir)
        stream = TokenStream(prefix, tokenizer)
        sources.append(PackedSamples(stream, name, seq_length, hash_integers(seed, number), shuffle))
    return sources[0] if len(sources) == 1 else BlendedSamples(sources, weights)


def _indexed_prefix(name: str) -> Path | None:
    path, prefix = Path(name).expanduser(), as_prefix(name)
    if name == PYDOC or not prefix.name or (path.is_file() and path == prefix):
        return None
    if path != prefix or any(with_suffix(prefix, suffix).exists() for suffix in (".bin", ".idx")):
        return prefix
    if not path.exists():
        raise UserError(f"No data at {name}: it is not a file or a folder, and there is no {name}.bin.")
    return None


def parse_blend(items: list[str]) -> tuple[list[str], list[Fraction] | None]:
    if not items:
        raise UserError("No data path was given.")
    numbers = [_as_weight(item) for item in items]
    if all(number is None or Path(item).exists() for item, number in zip(items, numbers, strict=True)):
        return items, None
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(items):
        raise UserError(f"Cannot read the blend {' '.join(items)}. Give paths alone, or a weight before every path.")
    if min(weights) < 0 or max(weights) == 0:
        raise UserError(f"The blend {' '.join(items)} needs weights of zero or more, and one above zero.")
    return [name for name, weight in zip(items[1::2], weights, strict=True) if weight], [w for w in weights if w]


def _as_weight(item: str) -> Fraction | None:
    try:
        return Fraction(str(float(item)))
    except ValueError:
        return None
