"""Generated repeats: random tokens, and the same tokens again. Only a model that copies can predict the second half."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from primus_hybrid.data.order import hash_integers
from primus_hybrid.data.samples import Rows, SampleOrigin, Samples

REPEATS = "generated repeats"
SHORTEST, LONGEST = 32, 192
"""Of a document's half."""
LONG_SAMPLE = 1025
"""Beyond this many tokens, every other sample or so begins with a long document."""


def repeat_sample(
    rng: np.random.Generator, length: int, ids: np.ndarray, start: Sequence[int] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """`length` tokens, and whether each begins a document. A document is `start`, n of `ids`, and those n again.

    What is too little for a document, such as the last token of an odd length, is the beginning of one.
    """
    longest = max(min(LONGEST, (length - len(start)) // 2), 1)
    shortest = max(longest * SHORTEST // LONGEST, 1)
    documents: list[np.ndarray] = []
    left = length
    while left > 0:
        room = (left - len(start)) // 2
        is_long = length > LONG_SAMPLE and not documents and rng.random() < 0.5
        low, high = (longest + 1, room) if is_long else (shortest, longest)
        half = int(rng.integers(low, high, endpoint=True))
        if room - half < shortest + len(start):
            half = max(room if room <= high else room - shortest - len(start), 1)
        documents.append(np.concatenate([np.array(start, np.int64), np.tile(rng.choice(ids, half), 2)])[:left])
        left -= len(documents[-1])
    return np.concatenate(documents), np.concatenate([np.arange(len(it)) == 0 for it in documents])


def from_the_corpus(samples: int, share: float) -> int:
    """How many of a run's first samples are not repeats."""
    return samples - int(samples * Fraction(str(share)))


class WithRepeats(Samples):
    """A corpus's samples, all of them and in their order, with repeats spread evenly between them."""

    def __init__(self, corpus: Samples, share: float, seed: int, ids: np.ndarray, start: Sequence[int]) -> None:
        self.corpus, self._share, self._seed, self._ids, self._start = corpus, share, seed, ids, start
        self.seq_length, self.samples_per_pass = corpus.seq_length, corpus.samples_per_pass
        self.num_tokens, self.fingerprint = corpus.num_tokens, corpus.fingerprint
        self.is_in_bucket = corpus.is_in_bucket

    def _in_corpus(self, index: int) -> int | None:
        before = from_the_corpus(index, self._share)
        return before if from_the_corpus(index + 1, self._share) > before else None

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.row(index)[:2]

    def row(self, index: int) -> Rows:
        own = self._in_corpus(index)
        if own is not None:
            return self.corpus.row(own)
        rng = np.random.default_rng(hash_integers(self._seed, REPEATS, index))
        return Rows.of_text(*repeat_sample(rng, self.seq_length + 1, self._ids, self._start))

    def place(self, index: int) -> SampleOrigin:
        own = self._in_corpus(index)
        return SampleOrigin(REPEATS, []) if own is None else self.corpus.place(own)
