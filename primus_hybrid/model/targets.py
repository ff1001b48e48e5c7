"""What each position of a sample is to predict."""

import numpy as np

from primus_hybrid.config import Config


def targets(tokens: np.ndarray, starts: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Labels and weights [heads, rows, length] for samples [rows, length + 1]."""
    data, length = config.data, tokens.shape[1] - 1
    heads = 1 + config.model.pattern.mtp_depth
    labels = np.zeros((heads, len(tokens), length), np.int64)
    weights = np.zeros(labels.shape, np.float32)
    document = starts.cumsum(1)
    for head in range(min(heads, length)):
        reach = length - head
        labels[head, :, :reach] = tokens[:, head + 1 :]
        counts = ~starts[:, head + 1 :] if data.eod_mask_loss else True
        if head and data.reset_at_documents:
            counts = document[:, head + 1 :] == document[:, :reach]
        weights[head, :, :reach] = counts
    return labels, weights


def isolated(scored: np.ndarray, config: Config) -> np.ndarray:
    """[rows, 1]: whether a row's documents are kept apart. Conversations always are, and their rows begin unscored."""
    return ~scored[:, :1] | config.data.reset_at_documents


def padded_positions(padding: np.ndarray) -> np.ndarray:
    """[rows, length]: the positions whose target is padding.

    That includes the position of the last real token, which would be no input if the row ended with it.
    """
    return padding[:, 1:].copy()


def masked(weights: np.ndarray, starts: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Weights [heads, rows, length] that are 0 where a conversation's token is not `scored`, [rows, length + 1]."""
    if scored.all():
        return weights
    weights, document, length = weights.copy(), starts.cumsum(1), weights.shape[2]
    for head in range(len(weights)):
        reach = max(length - head, 0)
        counts = np.zeros(weights.shape[1:], bool)
        counts[:, :reach] = scored[:, head + 1 :] & (document[:, head + 1 :] == document[:, :reach])
        weights[head] *= counts | scored[:, :1]
    return weights
