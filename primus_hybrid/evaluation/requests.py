"""What an evaluation asks of a model, and what it gets back."""

from collections.abc import Callable, Sequence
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


Score = Callable[[Sequence[Request]], list[Answer]]
