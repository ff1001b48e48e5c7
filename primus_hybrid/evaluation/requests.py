"""What an evaluation asks of a model, and what it gets back."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Request:
    """A document of its own, of which the last `scored` tokens are to be predicted."""

    tokens: Sequence[int] | np.ndarray
    scored: int


@dataclass(frozen=True)
class Answer:
    """For each scored token, its log-probability, and the token that the model found likeliest in its place."""

    logprobs: np.ndarray
    likeliest: np.ndarray


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 takes the likeliest token. The filters apply in this order, as in transformers."""

    temperature: float = 0
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1
    min_p: float = 0


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue, until `max_new_tokens` new ones, a stop token, or a stop text in the new ones."""

    tokens: Sequence[int]
    max_new_tokens: int
    stop_tokens: Sequence[int] = ()
    stop_texts: Sequence[str] = ()
    sampling: Sampling = Sampling()
    seed: int = 0


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def prompt_seeds(seed: int, prompts: Iterable[Sequence[int]]) -> list[int]:
    """Each follows from the prompt's own tokens and not from its place, but a prompt that comes again gets another."""
    seeds, repeats = [], Counter[int]()
    for tokens in prompts:
        first = derived_seed(seed, list(tokens))
        seeds.append(derived_seed(first, repeats[first]))
        repeats[first] += 1
    return seeds


Score = Callable[[Sequence[Request]], list[Answer]]
Complete = Callable[[Sequence[Prompt]], list[list[int]]]
"""Gives each prompt's new tokens, with the one that stopped it."""
