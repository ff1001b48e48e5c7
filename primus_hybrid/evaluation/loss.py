"""The loss of a trained model on a text or a corpus, in one process."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from primus_hybrid.config import Config
from primus_hybrid.config.values import setting_value
from primus_hybrid.data.doubts import TRUST_SHARDS, refuse_unless_meant
from primus_hybrid.data.provenance import missing_start
from primus_hybrid.data.samples import BlendedSamples, Rows, Samples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.stream import TRAINING
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizer.sizes import TextSizes
from primus_hybrid.errors import UserError
from primus_hybrid.model.targets import isolated

if TYPE_CHECKING:
    from primus_hybrid.evaluation.scorer import Scorer


def open_for_scoring(
    data: str, tokenizer: Tokenizer, run: Config, length: int, text_field: str | None, trust_shards: bool = False
) -> Samples:
    """In file order. Of a Hub-style folder, it is the validation files."""
    sources = Sources(
        setting_value("data.valid_data_path", data, "--data"),
        "validate",
        long_conversations=run.data.long_conversations,
        trust_shards=trust_shards,
    )
    opened = sources.open(tokenizer, text_field or run.data.text_field, run.data.skip_bad_records)
    doubts = sources.doubts + missing_start(sources.prepared, tokenizer)
    refuse_unless_meant(doubts, {TRUST_SHARDS: trust_shards}, as_flag=True)
    samples = packed(opened, TRAINING, length, seed=0, shuffle=False)
    for source in samples:
        source.report_packing()
    return BlendedSamples(samples)


def _bits_per_byte(nats: float, size: float) -> float | None:
    return float(nats / math.log(2) / size) if size else None


def score_text(scorer: "Scorer", tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    token_ids = tokenizer.encode_prompt(text)
    if len(token_ids) < 2:
        raise UserError("--text needs at least two tokens: the first is only given, never predicted.")
    tokens = np.array([token_ids])
    losses = scorer.token_losses(Rows.of_text(tokens, np.zeros(tokens.shape, bool)))[0][0]
    size = TextSizes(tokenizer).of_targets(tokens, np.arange(len(token_ids))[None] == 0).sum()
    means = {"loss": float(losses.mean()), "bits_per_byte": _bits_per_byte(losses.sum(), size)}
    return means | {"token_ids": token_ids, "logprobs": (-losses).tolist()}


def score_samples(
    scorer: "Scorer", tokenizer: Tokenizer, samples: Samples, most: int | None, by_position: bool
) -> dict[str, Any]:
    """Over one pass, or over its first `most` samples. A position counts from the start of the token's context."""
    length, sizes, size = samples.seq_length, TextSizes(tokenizer), 0
    count = min(samples.samples_per_pass, most or samples.samples_per_pass)
    # A corpus shorter than one sample wraps round, and the repeats must not count.
    scored = min(length, (samples.num_tokens or length + 1) - 1)
    rows = scorer.capacity // length
    sums, counts = np.zeros(length), np.zeros(length)
    for first in tqdm(range(0, count, rows), unit="batch", disable=None, leave=False):
        read = samples.rows(first, min(rows, count - first)).part(np.s_[:, : scored + 1])
        losses, weights = scorer.token_losses(read)
        size += (sizes.of_targets(read.tokens, read.starts) * weights * read.targets_are_text).sum()
        index = np.arange(scored)
        resets = read.starts[:, :-1] & isolated(read.scored, scorer.model.config)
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
