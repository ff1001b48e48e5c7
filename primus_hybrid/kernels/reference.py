"""Every operation as its formula, a token at a time, differentiated by autograd. Slow; the other back ends match it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.fp8 import EmulatedFp8, Fp8Linear
from primus_hybrid.kernels.interface import GateActivation, Kernels

L2_NORM_EPS = 1e-6
SCORES_AT_ONCE, FEWEST_QUERIES = 1 << 26, 64
"""Attention takes long rows a block of queries at a time, and makes their scores again going backward."""


def widen(x: Tensor) -> Tensor:
    """`x` in at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def share_heads(x: Tensor, heads: int) -> Tensor:
    """[B, S, groups, D] to [B, S, heads, D]: consecutive heads share a group."""
    return x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def _l2_normalise(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()


def _rms_normalise(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _gather_shares(share: Tensor, group: ProcessGroup) -> Tensor:
    """All ranks' logits side by side. Only this rank's share carries a gradient."""
    shares = [torch.empty_like(share) for _ in range(group.size())]
    dist.all_gather(shares, share.detach(), group=group)
    shares[group.rank()] = share
    return torch.cat(shares, dim=-1)


def _delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, unit: bool
) -> tuple[Tensor, Tensor]:
    """The outputs and the final state. `decay` is [B, S, H, K or 1]."""
    q, k = (share_heads(widen(x) if unit else _l2_normalise(widen(x)), v.shape[2]) for x in (q, k))
    q = q * k.shape[-1] ** -0.5
    outputs = []
    tokens = (x.unbind(1) for x in (q, k, widen(v), decay, widen(beta)))
    for q_t, k_t, v_t, decay_t, beta_t in zip(*tokens, strict=True):
        state = decay_t[..., None] * state
        correction = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * correction[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1).to(v.dtype), state


def _state_space(
    state: Tensor, x: Tensor, dt: Tensor, decay: Tensor, b: Tensor, c: Tensor, d: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the final state, which is [B, H, V, state] here."""
    b, c = (share_heads(widen(it), x.shape[2]) for it in (b, c))
    outputs = []
    tokens = (t.unbind(1) for t in (widen(x) * dt[..., None], b, c, decay))
    for x_t, b_t, c_t, decay_t in zip(*tokens, strict=True):
        state = decay_t[..., None, None] * state + x_t[..., None] * b_t[..., None, :]
        outputs.append((state * c_t[..., None, :]).sum(-1))
    y = torch.stack(outputs, dim=1)
    return (y if d is None else y + d[:, None] * widen(x)).to(x.dtype), state


def _by_channel(log_decay: Tensor) -> Tensor:
    return log_decay if log_decay.dim() == 4 else log_decay[..., None]


class ReferenceKernels(Kernels):
    name = "reference"

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        total = torch.zeros_like(widen(x)) if bias is None else widen(bias)
        for lag, tap in enumerate(reversed(widen(weight).unbind(1))):
            earlier = torch.where((documents.positions >= lag)[..., None], widen(x).roll(lag, dims=1), 0)
            total = total + tap * earlier
        return F.silu(total).to(x.dtype)

    def conv_split(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        widths: tuple[int, ...],
        head_dim: int | None,
        copies: int,
        documents: Documents,
    ) -> tuple[Tensor, ...]:
        parts = list(self.causal_conv(x, weight, bias, documents).split(list(widths), -1))
        if head_dim:
            heads = (_l2_normalise(widen(part).unflatten(-1, (-1, head_dim))) for part in parts[:2])
            parts[:2] = (part.repeat_interleave(copies, 2).flatten(2) for part in heads)
        return tuple(part.to(x.dtype) for part in parts)

    def log_decay(self, x: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> Tensor:
        shifted = widen(x) + dt_bias.view(x.shape[-2:])
        rate = a_log.exp()[:, None]
        if lower_bound is None:
            return -rate * F.softplus(shifted)
        return lower_bound * torch.sigmoid(rate * shifted)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        rows, _, heads, value_dim = v.shape
        decay = _by_channel(log_decay).exp() * (documents.positions > 0)[..., None, None]
        state = widen(q.new_zeros(rows, heads, k.shape[-1], value_dim))
        return _delta_rule(state, q, k, v, decay, beta, unit)[0]

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, documents: Documents
    ) -> Tensor:
        rows, _, heads, value_dim = x.shape
        decay = (dt * a).exp() * (documents.positions > 0)[..., None]
        state = widen(b.new_zeros(rows, heads, value_dim, b.shape[-1]))
        return _state_space(state, x, dt, decay, b, c, d)[0]

    @torch.no_grad()
    def delta_rule_from(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, unit: bool = False
    ) -> Tensor:
        out, final = _delta_rule(state, q, k, v, _by_channel(log_decay).exp(), beta, unit)
        state.copy_(final)
        return out

    @torch.no_grad()
    def state_space_from(
        self, state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None
    ) -> Tensor:
        y, final = _state_space(state.mT, x, dt, (dt * a).exp(), b, c, d)
        state.copy_(final.mT)
        return y

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Documents, window: int = 0) -> Tensor:
        (rows, queries, heads, _), keys = q.shape, k.shape[1]
        wide_k, wide_v = (share_heads(widen(x), heads) for x in (k, v))

        def attend(q: Tensor, first: int) -> Tensor:
            """For the queries of the tokens from `first` on. No key before their first document is read."""
            begin, stop = first - int(documents.host_positions[:, first].max()), first + q.shape[1]
            scores = torch.einsum("bihk,bjhk->bhij", q, wide_k[:, begin:stop]) * scale
            index = torch.arange(begin, stop, device=q.device)
            lag = index[first - begin :, None] - index
            visible = (lag >= 0) & (lag <= documents.positions[:, first:stop, None]) & (lag < (window or keys))
            weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
            return torch.einsum("bhij,bjhv->bihv", weights, wide_v[:, begin:stop])

        block = max(SCORES_AT_ONCE // (rows * heads * keys), FEWEST_QUERIES)
        if queries <= block:
            return attend(widen(q), keys - queries).to(v.dtype)
        blocks = zip(widen(q).split(block, 1), range(keys - queries, keys, block), strict=True)
        return torch.cat([checkpoint(attend, *it, use_reentrant=False) for it in blocks], 1).to(v.dtype)

    def rotate(self, x: Tensor, table: Tensor, adjacent: bool, documents: Documents) -> Tensor:
        if plain := x.shape[-1] - 2 * table.shape[-1]:
            left, x = x.split([plain, x.shape[-1] - plain], -1)
        cos, sin = table[documents.positions][:, :, None].unbind(-2)
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1) if adjacent else x.chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
        return torch.cat([left, rotated], -1) if plain else rotated

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (_rms_normalise(widen(x), eps) * widen(weight)).to(x.dtype)

    def add_rms_norm(self, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x if addend is None else x + addend
        return self.rms_norm(total, weight, eps), total

    def norm_then_gate(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: GateActivation) -> Tensor:
        opening = torch.sigmoid(widen(gate)) if activation == "sigmoid" else F.silu(widen(gate))
        return (_rms_normalise(widen(x), eps) * widen(weight) * opening).to(x.dtype)

    def gate_then_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int) -> Tensor:
        gated = (widen(x) * F.silu(widen(gate))).unflatten(-1, (groups, -1))
        return (_rms_normalise(gated, eps).flatten(-2) * widen(weight)).to(x.dtype)

    def swiglu(self, x: Tensor, limit: float | None = None) -> Tensor:
        gate, up = widen(x).chunk(2, dim=-1)
        gate = F.silu(gate)
        if limit is not None:
            # Not `clamp`, whose gradient exactly at a limit is 1 up to torch 2.13 and then 0. bf16 often lands there.
            gate = torch.where(gate > limit, limit, gate)
            up = torch.where(up.abs() > limit, limit * up.detach().sign(), up)
        return (gate * up).to(x.dtype)

    def fp8_linear(self, x: Tensor, weight: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return Fp8Linear.apply(x, weight, rows, dtype, EmulatedFp8())

    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        pairs = zip(x.split(counts.tolist()), weight.unbind(), strict=True)
        return torch.cat([F.linear(tokens, expert) for tokens, expert in pairs])

    def linear_cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        vocab_size: int,
        group: ProcessGroup | None = None,
        z_loss: float = 0,
        unscaled: bool = False,
    ) -> tuple[Tensor, Tensor]:
        logits = F.linear(widen(hidden), widen(weight))
        if group is not None and group.size() > 1:
            logits = _gather_shares(logits, group)
        losses = F.cross_entropy(logits[:, :vocab_size], labels, reduction="none")
        penalties = z_loss * logits[:, :vocab_size].logsumexp(-1).square() if z_loss else 0
        return ((losses + penalties) * token_weights).sum(), losses.detach()
