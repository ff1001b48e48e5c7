"""Samples as the model takes them: flattened, with targets, loss weights and document boundaries."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from primus_hybrid.compat.pinned import send
from primus_hybrid.config import Config
from primus_hybrid.kernels import Documents
from primus_hybrid.layers.sublayer import PackedDocuments
from primus_hybrid.model.runtime import Runtime
from primus_hybrid.model.targets import isolated, masked, padded_positions, targets
from primus_hybrid.shapes import ModelShape


@dataclass
class MicroBatch:
    """T is this context-parallel rank's share of the tokens. Head 0 is the main one, and head d the d-th of MTP."""

    tokens: Tensor
    """[1, T]"""
    labels: Tensor
    """[heads, T]"""
    weights: Tensor
    """[heads, T]: the loss mask. 0 where the label does not count, and otherwise its weight."""
    packed: PackedDocuments


def micro_batch(
    tokens: np.ndarray,
    starts: np.ndarray,
    config: Config,
    runtime: Runtime,
    rows_that_count: int | None = None,
    make_targets: Callable[[np.ndarray, np.ndarray, Config], tuple[np.ndarray, np.ndarray]] = targets,
    scored: np.ndarray | None = None,
    padding: np.ndarray | None = None,
) -> MicroBatch:
    """From samples [rows, length + 1]. Rows from `rows_that_count` on only fill the batch.

    `scored` says of each token whether it may carry loss, as only the replies of a conversation do. `padding` says
    whether it only fills its row.
    """
    scored = np.ones(tokens.shape, bool) if scored is None else scored
    labels, weights = make_targets(tokens, starts, config)
    weights = masked(weights, starts, scored)
    weights[:, len(tokens) if rows_that_count is None else max(rows_that_count, 0) :] = 0
    boundaries = starts[:, :-1] & isolated(scored, config)
    boundaries[:, 0] = True
    cp, device = runtime.groups.cp, runtime.device

    def own(array: np.ndarray) -> Tensor:
        share = torch.from_numpy(array).flatten(1).chunk(cp.size(), 1)[cp.rank()].contiguous()
        return share if device.type == "cpu" else share.pin_memory().to(device, non_blocking=True)

    inputs, documents = tokens[:, :-1], Documents(torch.from_numpy(boundaries), device)
    if config.model.num_learned_positions:
        ModelShape.from_model(config.model).check_length(documents.longest, "A text", "Give a shorter one.")
    if padding is not None and padding.any():
        is_padded = padded_positions(padding)
        documents.padding = send(torch.from_numpy(is_padded), device)
        # MTP blocks read ahead. Past the end of a full row they find token 0, so they must find it in padding too.
        inputs = np.where(is_padded, 0, inputs)
    return MicroBatch(own(inputs[None]), own(labels), own(weights), PackedDocuments.of(documents))
