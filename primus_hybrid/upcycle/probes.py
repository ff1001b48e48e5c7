"""Text and repeats on which a model is judged against its teacher, and the two ends of a model for that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.samples import Rows
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.upcycle.result import Figures
from primus_hybrid.upcycle.standalone import Stream

TOKENS_PER_GEMM = 128
"""Logits are made for so many tokens at a time."""
SHORTEST = 16
"""The fewest tokens of a sample that can hold a repeat."""


@dataclass(frozen=True)
class Probes:
    """Samples [rows, length + 1]. The rows of text come first."""

    tokens: np.ndarray
    starts: np.ndarray
    of_text: np.ndarray
    """[rows, length]: the predictions that count as text."""
    of_copy: np.ndarray
    """Those of a token that is repeated, and that follows one which was."""

    @classmethod
    def of(cls, text: Rows, repeats: int, tokenizer: Tokenizer, seed: int) -> "Probes":
        """This text, and so many rows in which random tokens come twice."""
        rng, (rows, width), lead = np.random.default_rng([seed, 1]), text.tokens.shape, len(tokenizer.start)
        half = (width - lead) // 2
        drawn = np.tile(rng.choice(tokenizer.ordinary_ids, (repeats, half)), 3)
        repeated = np.column_stack([np.tile(np.array(tokenizer.start, np.int64), (repeats, 1)), drawn])[:, :width]
        is_repeat = np.arange(rows + repeats)[:, None] >= rows
        return cls(
            np.concatenate([text.tokens, repeated]),
            np.concatenate([text.starts, np.zeros(repeated.shape, bool)]),
            np.pad(text.scored[:, 1:], ((0, repeats), (0, 0))),
            is_repeat & (np.arange(1, width) > lead + half),
        )


def embedded(weights: Weights, tokens: np.ndarray, starts: np.ndarray, device: torch.device) -> Stream:
    """The stream before the first layer, for samples [rows, length + 1]."""
    marks = torch.from_numpy(starts[:, :-1].copy())
    marks[:, 0] = True
    values = weights.read("embedding")[torch.from_numpy(tokens[:, :-1])].float()
    return Stream((values * weights.model.embedding_multiplier).to(device), marks)


def judged(ends: Sequence[tuple[Weights, Stream]], probes: Probes) -> list[Figures]:
    """For each model and its stream after the last layer. The first is the teacher."""
    device, heads = ends[0][1].values.device, {}
    for weights in {id(weights): weights for weights, _ in ends}.values():
        names = "final_norm", "output" if weights.model.untie_embeddings_and_output_weights else "embedding"
        heads[id(weights)] = [weights.read(name).to(device, torch.float32) for name in names]

    def log_probabilities(weights: Weights, stream: Tensor) -> Tensor:
        gain, matrix = heads[id(weights)]
        normed = F.rms_norm(stream, gain.shape, gain, weights.model.layernorm_epsilon)
        return F.linear(normed / weights.model.logits_scaling, matrix).log_softmax(-1)

    labels, of_text, of_copy = (
        torch.from_numpy(array.flatten()).to(device) for array in (probes.tokens[:, 1:], probes.of_text, probes.of_copy)
    )
    sums = torch.zeros(len(ends), 3, dtype=torch.float64, device=device)
    for part in (of_text | of_copy).nonzero()[:, 0].split(TOKENS_PER_GEMM):
        taught = log_probabilities(ends[0][0], ends[0][1].flat[part])
        likely = taught.exp()
        for number, (weights, stream) in enumerate(ends):
            own = log_probabilities(weights, stream.flat[part]) if number else taught
            loss, kl = F.nll_loss(own, labels[part], reduction="none"), (likely * (taught - own)).sum(-1)
            sums[number] += torch.stack([loss[of_text[part]].sum(), kl[of_text[part]].sum(), loss[of_copy[part]].sum()])
    counts = torch.stack([of_text.sum(), of_text.sum(), of_copy.sum()])
    return [Figures(*row) for row in (sums / counts).tolist()]
