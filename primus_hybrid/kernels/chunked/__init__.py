"""The PyTorch back end: batched matrix products over chunks of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.reference import ReferenceKernels, widen

CHUNK = 16


def _scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, documents: Documents) -> Tensor:
    length, heads = v.shape[1:3]
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    g = torch.where((documents.positions > 0)[..., None, None], g, -200.0)

    def chunks(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, -length % CHUNK)).unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)

    q, k, v, g = map(chunks, (q, k, v, g))
    lower = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=v.device).tril(-1)[..., None]
    between = (g[..., None, :] * lower).cumsum(-3).exp()
    decayed = between * k[..., None, :, :]
    scores = (q[..., None, :] * decayed).sum(-1).tril()
    from_start = g.cumsum(-2).exp()
    w = torch.zeros_like(k)
    if beta is not None:
        beta = chunks(beta[..., None])
        overlap = beta * (k[..., None, :] * decayed).sum(-1).tril(-1)
        w, v = (
            torch.linalg.solve_triangular(overlap, beta * x, upper=False, unitriangular=True)
            for x in (k * from_start, v)
        )
    state = v.new_zeros(*v.shape[1:3], k.shape[-1], v.shape[-1])
    outputs = []
    parts = (q * from_start, scores, w, v, decayed[..., -1, :, :], from_start[..., -1, :, None])
    for q_n, scores_n, w_n, v_n, k_n, total in zip(*(x.unbind() for x in parts), strict=True):
        written = v_n - w_n @ state
        outputs.append(q_n @ state + scores_n @ written)
        state = total * state + k_n.mT @ written
    return torch.cat(outputs, dim=2).transpose(1, 2)[:, :length]


class ChunkedKernels(ReferenceKernels):
    name = "chunked"

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents
    ) -> Tensor:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (widen(q), widen(k)))
        g = log_decay if log_decay.dim() == 4 else log_decay[..., None]
        return _scan(q * q.shape[-1] ** -0.5, k, widen(v), g, widen(beta), documents).to(v.dtype)

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, documents: Documents
    ) -> Tensor:
        y = _scan(widen(c), widen(b), x * dt[..., None], (dt * a)[..., None], None, documents)
        return (y + d[:, None] * x).to(x.dtype)
