"""The delta rule and Mamba2's scan as matrix products over chunks of tokens.

Tensors are laid out [N, B, G, R, C, D]: N chunks of C tokens, B rows, and G groups of R heads that share q and k.
A document's first token has a decay of exactly 0, which is all that isolates documents. Given a state in place of
the documents, the rows go on from it, as `Kernels.delta_rule_from` has it.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.kernels.chunked.channel_decay import ChannelDecay
from primus_hybrid.kernels.chunked.pointwise import l2_normalise
from primus_hybrid.kernels.chunked.scans import Scan, by_chunk
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.reference import widen

FORGET = -1e4
"""A log-decay whose exponential is 0 even in fp64, and which is finite so that masks can multiply it."""


def _padded(x: Tensor, chunk: int) -> Tensor:
    """[B, S, H, D] with zeros up to the end of the last chunk."""
    padding = -x.shape[1] % chunk
    return F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x


def _to_chunks(x: Tensor, groups: int, chunk: int) -> Tensor:
    """[B, S, H, D] as [N, B, G, R, C, D] in at least fp32. Where it can be, it is a view."""
    return by_chunk(_padded(widen(x), chunk), groups, chunk)


def _continues(start: Documents | Tensor, v: Tensor, chunk: int) -> Tensor:
    """[N, B, 1, 1, C, 1]: false at a document's first token."""
    begins = start.positions == 0 if isinstance(start, Documents) else v.new_zeros(v.shape[:2], dtype=torch.bool)
    return ~by_chunk(_padded(begins[..., None, None], chunk), 1, chunk).contiguous()


def _scan(*operands: Tensor, v: Tensor, start: Documents | Tensor, chunk: int) -> Tensor:
    if not torch.is_grad_enabled():  # A Function cannot see this for itself.
        operands, v = tuple(x.detach() for x in operands), v.detach()
    state = None if isinstance(start, Documents) else start
    out = Scan.apply(state, *operands, _padded(widen(v), chunk)).to(v.dtype)
    return out[:, : v.shape[1]] if out.shape[1] > v.shape[1] else out


@cache
def _span_tables(chunk: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Which tokens t lie in each span j < t <= i, in base 2, for pairs (i, j), then (i, start), then (end, j).

    Returns that [C, C C + 2 C] matrix, and an offset that sends the pairs with j > i to 0.
    """
    with torch.inference_mode(False):
        index = torch.arange(chunk, device=device)
        t, i, j = index[:, None, None], index[:, None], index
        inside = torch.cat([((j < t) & (t <= i)).flatten(1), i <= j, i > j], dim=1)
        return inside.to(dtype) * math.log2(math.e), F.pad((j > i).flatten().to(dtype) * FORGET, (0, 2 * chunk))


def _head_decays(log_decay: Tensor, continues: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From one log-decay a head [..., C, 1], the decays between tokens [..., C, C], from the start and to the end.

    Each span is summed afresh: a difference of running sums would lose the weak decays that follow a strong one.
    """
    chunk = log_decay.shape[-2]
    inside, offset = _span_tables(chunk, log_decay.device, log_decay.dtype)
    log_decay = torch.where(continues, log_decay.clamp(min=FORGET), FORGET)
    decays = torch.addmm(offset, log_decay.view(-1, chunk), inside).exp2_().view(*log_decay.shape[:-2], -1, chunk)
    between, from_start, to_end = decays.split([chunk, 1, 1], dim=-2)
    return between, from_start.mT, to_end.mT


def _scan_with_head_decay(
    readers: Tensor,
    writers: Tensor,
    log_decay: Tensor,
    step: Tensor,
    v: Tensor,
    start: Documents | Tensor,
    skip: Tensor | None = None,
) -> Tensor:
    """`step` [N, B, G, R, C, 1] scales what each token writes, and `skip` is added to the scores."""
    chunk, reads = readers.shape[3:5]
    between, from_start, to_end = _head_decays(log_decay, _continues(start, v, chunk))
    products = (readers.flatten(3, 4) @ writers.mT).unflatten(3, (1, chunk, reads))
    weights = (between * step.mT)[..., None, :]
    scores = products * weights if skip is None else torch.addcmul(skip, products, weights)
    total = from_start[:, :, :, None, :, -1]
    return _scan(readers, writers, scores, from_start, to_end * step, total, v=v, start=start, chunk=chunk)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, start: Documents | Tensor, chunk: int, unit: bool
) -> Tensor:
    """The scan solves for each token's error. What a token writes is beta times that, so beta scales the scores."""
    groups, scale = k.shape[2], k.shape[3] ** -0.5
    q, k = _to_chunks(q, groups, chunk), _to_chunks(k, groups, chunk)
    q, k = (q.contiguous() * scale, k.contiguous()) if unit else (l2_normalise(q, scale), l2_normalise(k, 1.0))
    beta = _to_chunks(beta[..., None], groups, chunk).contiguous()
    if log_decay.dim() == 3:
        q, k, log_decay = q.squeeze(3), k.squeeze(3), _to_chunks(log_decay[..., None], groups, chunk).contiguous()
        return _scan_with_head_decay(torch.stack([q, k], dim=-2), k, log_decay, beta, v, start)
    operands = ChannelDecay.apply(q, k, _to_chunks(log_decay, groups, chunk), _continues(start, v, chunk))
    # Each head has decayed q and k in its own way, and so is a group of its own.
    readers, writers, scores, total, beta = (x.flatten(2, 3) for x in (*operands, beta))
    scores, beta = (scores * beta.mT[..., None, :]).unsqueeze(3), beta.unsqueeze(3)
    return _scan(readers, writers, scores, torch.ones_like(beta), beta, total[..., None], v=v, start=start, chunk=chunk)


def state_space(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, start: Documents | Tensor, chunk: int
) -> Tensor:
    """The step size and the skip connection go into the scores, so x takes no pass for either."""
    groups = b.shape[2]
    b, c, dt = (_to_chunks(tensor, groups, chunk).contiguous() for tensor in (b, c, dt[..., None]))
    skip = d.view(groups, -1, 1, 1, 1) * torch.eye(chunk, dtype=d.dtype, device=d.device)[:, None]
    log_decay = dt * a.view(groups, -1, 1, 1)
    return _scan_with_head_decay(c.squeeze(3).unsqueeze(-2), b.squeeze(3), log_decay, dt, x, start, skip)
