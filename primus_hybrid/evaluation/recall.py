"""In-context recall by distance, on samples that are drawn from a seed.

A sample is random tokens, and then a tail that repeats some of those which lie exactly `distance` before it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.requests import Request, Score

LEAD, TAIL = 8, 16
"""The tokens before the first one that is repeated, and those of the tail."""
MARGIN = 32
"""What a context holds besides the distance: the lead, the tail and any start tokens."""
ENTRY = 4
"""A key and its value have two tokens each."""
CUE = 4
"""The tokens of a copied passage that only show where it is."""
FEWEST_SYMBOLS, MOST_SYMBOLS = 16, 1024

Sample = tuple[np.ndarray, np.ndarray]
"""Tokens, and for each one of the tail whether it is an answer."""


def alphabet(tokenizer: Tokenizer) -> np.ndarray:
    """The first ordinary tokens that spell letters or digits. In most vocabularies those are the commonest."""
    added, symbols = tokenizer.backend.get_added_tokens_decoder(), []
    for token in range(tokenizer.vocab_size):
        if token not in added and token != tokenizer.eod and tokenizer.decode([token]).removeprefix(" ").isalnum():
            symbols.append(token)
            if len(symbols) == MOST_SYMBOLS:
                break
    if len(symbols) < FEWEST_SYMBOLS:
        raise UserError(
            f"Recall needs {FEWEST_SYMBOLS} tokens that spell letters or digits, and the tokenizer has {len(symbols)}."
        )
    return np.array(symbols)


def distances(length: int) -> list[int]:
    """The powers of two that fit in a context, and the longest distance that does."""
    longest = (length - MARGIN) // ENTRY * ENTRY
    if longest < TAIL:
        raise UserError(f"Recall needs a seq_length of at least {MARGIN + TAIL}, not {length}.")
    return [*(2**power for power in range(longest.bit_length()) if TAIL <= 2**power < longest), longest]


def lookup(rng: np.random.Generator, symbols: np.ndarray, distance: int) -> Sample:
    """Keys with their values. Every other entry of the tail is an earlier one, whose key appears nowhere else."""
    half, count = len(symbols) // 2, (LEAD + distance + TAIL) // ENTRY
    asked = np.arange(count - TAIL // ENTRY, count)[1::2]
    keys = rng.permutation(half**2) if count > half**2 else rng.choice(half**2, count, replace=False)
    entries = np.column_stack([keys // half, keys % half, rng.integers(half, len(symbols), (len(keys), 2))])
    # Where the keys run out, the entries that are not asked for come round again.
    rows = np.resize(entries[len(asked) :], (count, ENTRY))
    rows[asked] = rows[asked - distance // ENTRY] = entries[: len(asked)]
    answers = np.zeros(rows.shape, bool)
    answers[asked, ENTRY // 2 :] = True
    return symbols[rows.ravel()], answers.ravel()[-TAIL:]


def copy(rng: np.random.Generator, symbols: np.ndarray, distance: int) -> Sample:
    """The tail repeats a passage."""
    tokens = rng.choice(symbols, LEAD + distance + TAIL)
    tokens[-TAIL:] = tokens[LEAD : LEAD + TAIL]
    return tokens, np.arange(TAIL) >= CUE


TASKS: dict[str, Callable[[np.random.Generator, np.ndarray, int], Sample]] = {"lookup": lookup, "copy": copy}


class Recall:
    def __init__(self, tokenizer: Tokenizer, length: int, samples: int, seed: int = 0) -> None:
        self.symbols, self.distances = alphabet(tokenizer), distances(length)
        self.start, self.samples, self.seed = np.array(tokenizer.start, int), samples, seed

    def measure(self, score: Score) -> list[dict[str, Any]]:
        """The share of answer tokens that the model finds likeliest, given the right tokens before each."""
        results = []
        for number, (task, draw) in enumerate(TASKS.items()):
            for distance in self.distances:
                rng = np.random.default_rng([self.seed, number, distance])
                samples = [draw(rng, self.symbols, distance) for _ in range(self.samples)]
                answers = score([Request(np.concatenate([self.start, tokens]), TAIL) for tokens, _ in samples])
                pairs = zip(samples, answers, strict=True)
                right = np.concatenate([(found.likeliest == tokens[-TAIL:])[asked] for (tokens, asked), found in pairs])
                figures = {"accuracy": float(right.mean()), "answers": len(right)}
                results.append({"task": task, "distance": distance} | figures)
        return results
