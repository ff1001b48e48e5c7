"""The state of a recurrence after some tokens. No kernel returns it, so further tokens that only ask read it out."""

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.documents import Documents


def _followed_by_zeros(x: Tensor, count: int) -> Tensor:
    return F.pad(x.float(), (0, 0) * (x.dim() - 1) + (0, count))[None]


def _followed_by_unit_vectors(queries: Tensor) -> Tensor:
    _, heads, width = queries.shape
    return torch.cat([queries.float(), torch.eye(width, device=queries.device)[:, None].expand(-1, heads, -1)])[None]


def delta_rule_state(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """[K, H, V] after one document. The inputs are those of `Kernels.delta_rule` without the rows."""
    width = q.shape[-1]
    k, v, log_decay, beta = (_followed_by_zeros(x, width) for x in (k, v, log_decay, beta))
    documents = Documents.whole_rows(1, len(q) + width, q.device)
    outputs = ChunkedKernels().delta_rule(_followed_by_unit_vectors(q), k, v, log_decay, beta, documents)
    return outputs[0, -width:] * width**0.5


def state_space_state(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """[state, H, V] after one document. The inputs are those of `Kernels.state_space` without the rows."""
    width = c.shape[-1]
    x, dt, b = (_followed_by_zeros(values, width) for values in (x, dt, b))
    documents = Documents.whole_rows(1, len(c) + width, c.device)
    return ChunkedKernels().state_space(x, dt, a, b, _followed_by_unit_vectors(c), a * 0, documents)[0, -width:]
