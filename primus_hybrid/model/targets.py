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
