"""The recurrences for one token a row. They update the state [B, H, K, V] in place, in as few passes as torch can."""

import torch
from torch import Tensor

from primus_hybrid.kernels.reference import L2_NORM_EPS, share_heads


def delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, unit: bool) -> Tensor:
    rows, heads, key_dim, _ = state.shape
    readers = torch.cat([q, k], 1).float()
    if not unit:
        readers *= readers.square().sum(-1, keepdim=True).add_(L2_NORM_EPS).rsqrt_()
    readers = share_heads(readers, heads).transpose(1, 2)
    q, k = readers.split(1, 2)
    state.mul_(log_decay.exp().reshape(rows, heads, -1, 1))
    # One product reads the state with both. The query's part then lacks only what this token writes.
    by_query, by_key = (readers @ state).split(1, 2)
    written = (v.transpose(1, 2) - by_key).mul_(beta.transpose(1, 2)[..., None])
    state.addcmul_(k.mT, written)
    out = torch.addcmul(by_query, (q * k).sum(-1, keepdim=True), written).mul_(key_dim**-0.5)
    return out.transpose(1, 2).to(v.dtype)


def state_space(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None) -> Tensor:
    b, c = (share_heads(it.float(), state.shape[1]).transpose(1, 2) for it in (b, c))
    state.mul_((dt * a).exp_().mT[..., None])
    state.addcmul_(b.mT, (x * dt[..., None]).transpose(1, 2))
    y = (c @ state).transpose(1, 2)
    return (y if d is None else y.addcmul_(x, d[:, None])).to(x.dtype)
