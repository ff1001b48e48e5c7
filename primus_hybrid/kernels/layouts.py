"""The documents with which the check repeats a use of a kernel."""

from itertools import accumulate

import torch

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.interface import SCANS
from primus_hybrid.kernels.repeats import PERIOD
from primus_hybrid.kernels.samples import AWKWARD_LENGTHS
from primus_hybrid.kernels.uses import Use

USUAL_DOCUMENT = 1000
"""Tokens, about as in web text. Kernels are tuned on the first documents that they meet."""
SMALL_TENSOR_BYTES = 2**31
"""On ROCm, Triton compiles a kernel anew for a tensor of this size or more."""


def packed_rows(rows: int, length: int, device: torch.device) -> Documents:
    """Each row has a few documents of awkward lengths, and then documents of the usual length."""
    awkward = list(accumulate(AWKWARD_LENGTHS))
    starts = [*awkward, *range(awkward[-1], length, USUAL_DOCUMENT)]
    # With its odd end cut off, the last document repeats the same sample as those before it.
    starts.append(length - max(length - starts[-1], 0) % PERIOD)
    documents = Documents.whole_rows(rows, length, device)
    documents.starts[:, [start for start in starts if start < length]] = True
    return documents


def _crowded_rows(use: Use, rows: int, length: int, device: torch.device) -> Documents:
    """So many documents that a scan's states, of which each document has at least one, are no small tensor."""
    given = dict(use.arguments)
    keys, values = (given[name] for name in (("b", "x") if use.method == "state_space" else ("k", "v")))
    state_bytes = keys.shape[-1] * values.shape[-2] * values.shape[-1] * values.dtype.itemsize
    documents = Documents.whole_rows(rows, length, device)
    documents.starts[:, :: max(rows * length * state_bytes // SMALL_TENSOR_BYTES, 2)] = True
    return documents


def layouts_of(use: Use, device: torch.device) -> list[Documents | None]:
    """Between them they launch every binary that the use can, however many documents its rows have."""
    if use.documents is None:
        return [None]
    rows, length = use.documents.rows, use.documents.length
    if not use.documents.packed:
        return [Documents.whole_rows(rows, length, device)]
    usual = packed_rows(rows, length, device)
    if not (torch.version.hip and use.method in SCANS):
        return [usual]
    fewest = Documents.whole_rows(rows, length, device)
    fewest.starts[0, min(64, length // 2)] = True  # At the end of a chunk, so that it adds no state.
    return [usual, fewest, _crowded_rows(use, rows, length, device)]
