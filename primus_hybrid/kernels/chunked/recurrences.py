"""The delta rule and Mamba2's scan as matrix products over chunks of tokens.

Tensors are laid out [N, B, G, R, C, D]: N chunks of C tokens, B rows, and G groups of R heads that share q and k.
A document's first token has a decay of exactly 0, which is all that isolates documents.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.kernels.chunked.channel_decay import ChannelDecay
from primus_hybrid.kernels.chunked.pointwise import l2_normalise
from primus_hybrid.kernels.chunked.scans import DeltaScan, LinearScan
from primus_hybrid.kernels.documents import Documents

CPU_SEGMENT_ELEMENTS = 2**19
"""A CPU works through long inputs in segments of about this many values, which stay in its cache."""
FORGET = -1e4
"""A log-decay whose exponential is 0 even in fp64, and which is finite so that masks can multiply it."""

Segment = Callable[..., tuple[Tensor, Tensor]]


def _to_chunks(x: Tensor, groups: int, chunk: int, dtype: torch.dtype) -> Tensor:
    """[B, S, H, D] to contiguous [N, B, groups, H / groups, C, D], padded with zeros."""
    if padding := -x.shape[1] % chunk:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    x = x.unflatten(2, (groups, -1)).unflatten(1, (-1, chunk)).permute(1, 0, 3, 4, 2, 5)
    return x.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _run_segments(segment: Segment, inputs: Sequence[Tensor], documents: Documents, chunk: int) -> Tensor:
    """Feeds `segment(state, continues, q, k, v, ...)` the chunks of inputs [B, S, heads, D]; returns [B, S, H, V]."""
    _, k, v = inputs[:3]
    rows, length, heads, value_dim = v.shape
    groups, key_dim = k.shape[2:]
    dtype = torch.promote_types(v.dtype, torch.float32)
    size = length
    if v.is_cpu:
        size = chunk * math.ceil(CPU_SEGMENT_ELEMENTS / (rows * chunk * heads * max(key_dim, value_dim)))
    starts = (documents.positions == 0)[..., None, None]
    state = v.new_zeros(rows * heads, key_dim, value_dim, dtype=dtype)
    outputs = []
    pieces = [x.split(size, dim=1) if size < length else (x,) for x in (starts, *inputs)]
    for starts, *parts in zip(*pieces, strict=True):
        continues = ~_to_chunks(starts, 1, chunk, torch.bool)
        out, state = segment(state, continues, *(_to_chunks(x, groups, chunk, dtype) for x in parts))
        outputs.append(out.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).to(v.dtype))
    out = (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).contiguous().flatten(1, 2)
    return out[:, :length] if out.shape[1] > length else out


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


def _merge_heads(*operands: Tensor) -> list[Tensor]:
    return [x.flatten(1, 3) for x in operands]


def _delta_segment(
    unit: bool, state: Tensor, continues: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    scale = q.shape[-1] ** -0.5
    q, k = (q * scale, k) if unit else (l2_normalise(q, scale), l2_normalise(k, 1.0))
    if log_decay.shape[-1] > 1:
        operands = ChannelDecay.apply(q, k, log_decay, continues)
    else:
        between, from_start, to_end = _head_decays(log_decay, continues)
        scores = (q @ k.mT) * between, (k @ k.mT) * between
        operands = *scores, q * from_start, k * from_start, k * to_end, from_start[..., -1:, :]
    return DeltaScan.apply(*_merge_heads(*operands, v, beta), state)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, chunk: int, unit: bool
) -> Tensor:
    log_decay = log_decay if log_decay.dim() == 4 else log_decay[..., None]
    return _run_segments(partial(_delta_segment, unit), (q, k, v, log_decay, beta[..., None]), documents, chunk)


def state_space(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, documents: Documents, chunk: int
) -> Tensor:
    groups = b.shape[2]
    rate = a.view(groups, -1, 1, 1)
    skip = d.view(groups, -1, 1, 1) * torch.eye(chunk, dtype=d.dtype, device=d.device)

    def segment(state: Tensor, continues: Tensor, c: Tensor, b: Tensor, x: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        # The step size and the skip connection go into the small operands, so x is only ever multiplied by matrices.
        between, from_start, to_end = _head_decays(dt * rate, continues)
        scores = torch.addcmul(skip, c @ b.mT, between * dt.mT)
        operands = scores, c * from_start, b * (to_end * dt), from_start[..., -1:, :], x
        return LinearScan.apply(*_merge_heads(*operands), state)

    return _run_segments(segment, (c, b, x, dt[..., None]), documents, chunk)
