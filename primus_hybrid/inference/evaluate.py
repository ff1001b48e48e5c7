"""Losses of a trained model, in one process."""

import math
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from primus_hybrid.data.samples import Rows, Samples
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizer.sizes import TextSizes
from primus_hybrid.errors import UserError
from primus_hybrid.model.batch import micro_batch
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.targets import isolated
from primus_hybrid.planning.plan import AUTO_TOKENS


@torch.no_grad()
def _token_losses(model: ParallelModel, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Losses and their weights, [rows, length], for samples [rows, length + 1]."""
    tokens = rows.tokens
    batch = micro_batch(tokens, rows.starts, model.config, model.runtime, scored=rows.scored)
    _, losses = model.losses(model.chunks[0], batch, mtp=False)
    return losses.view(len(tokens), -1).double().cpu().numpy(), batch.weights[0].view(len(tokens), -1).cpu().numpy()


def _bits_per_byte(nats: float, size: float) -> float | None:
    return float(nats / math.log(2) / size) if size else None


def score_text(model: ParallelModel, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    if len(token_ids := tokenizer.encode_prompt(text)) < 2:
        raise UserError("--text needs at least two tokens: the first is only given, never predicted.")
    tokens = np.array([token_ids])
    losses = _token_losses(model, Rows.of_text(tokens, np.zeros(tokens.shape, bool)))[0][0]
    size = TextSizes(tokenizer).of_targets(tokens, np.arange(len(token_ids))[None] == 0).sum()
    means = {"loss": float(losses.mean()), "bits_per_byte": _bits_per_byte(losses.sum(), size)}
    return means | {"token_ids": token_ids, "logprobs": (-losses).tolist()}


def score_samples(
    model: ParallelModel, tokenizer: Tokenizer, samples: Samples, most: int | None, by_position: bool
) -> dict[str, Any]:
    """Over one pass, or over its first `most` samples. A position counts from the start of the token's context."""
    length, sizes, size = samples.seq_length, TextSizes(tokenizer), 0
    count = min(samples.samples_per_pass, most or samples.samples_per_pass)
    # A corpus shorter than one sample wraps round, and the repeats must not count.
    scored = min(length, (samples.num_tokens or length + 1) - 1)
    rows = max(AUTO_TOKENS[False] * (1 if model.runtime.device.type == "cpu" else 4) // length, 1)
    sums, counts = np.zeros(length), np.zeros(length)
    for first in tqdm(range(0, count, rows), unit="batch", disable=None, leave=False):
        read = Rows.read(samples, first, min(rows, count - first)).part(np.s_[:, : scored + 1])
        losses, weights = _token_losses(model, read)
        size += (sizes.of_targets(read.tokens, read.starts) * weights * read.targets_are_text).sum()
        index = np.arange(scored)
        resets = read.starts[:, :-1] & isolated(read.scored, model.config)
        positions = (index - np.maximum.accumulate(index * resets, axis=1)).ravel()
        sums += np.bincount(positions, (losses * weights).ravel(), length)
        counts += np.bincount(positions, weights.ravel(), length)
    if not counts.any():
        raise UserError("The data holds no token to predict. Give a longer text.")
    result: dict[str, Any] = {"loss": float(sums.sum() / counts.sum()), "tokens": int(counts.sum())}
    result["bits_per_byte"] = _bits_per_byte(sums.sum(), size)
    if by_position:
        result["loss_by_position"] = [total / n if n else None for total, n in zip(sums, counts, strict=True)]
        result["tokens_by_position"] = counts.astype(int).tolist()
    return result
