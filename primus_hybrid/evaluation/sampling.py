"""From one token's logits to the token."""

import torch
from torch import Tensor

from primus_hybrid.evaluation.requests import Sampling


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """[vocabulary], with 0 for the tokens that a filter removes. They need not add up to 1."""
    # In fp64, the smallest temperature is still above 0.
    scaled = (logits - logits.max()).double() / sampling.temperature
    if 0 < sampling.top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(sampling.top_k).values[-1], -torch.inf)
    shares = scaled.softmax(-1)
    if sampling.top_p < 1:
        ordered, order = shares.sort(descending=True, stable=True)
        is_needed = ordered.cumsum(0) - ordered < sampling.top_p
        shares = shares.scatter(0, order, ordered * is_needed)
    return shares * (shares >= sampling.min_p * shares.max()) if sampling.min_p else shares


def sample(logits: Tensor, sampling: Sampling, seed: int) -> Tensor:
    """By the Gumbel-max trick, under which rounding in the logits changes the token only at a near tie."""
    shares = probabilities(logits, sampling)
    noise = torch.empty_like(shares).exponential_(generator=torch.Generator(logits.device).manual_seed(seed))
    return (shares / noise).argmax()
