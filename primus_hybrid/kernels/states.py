"""The state of a recurrence after one document."""

from torch import Tensor

from primus_hybrid.kernels.chunked import ChunkedKernels


def delta_rule_state(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """[K, H, V]. The inputs are those of `Kernels.delta_rule` without the rows."""
    state = log_decay.new_zeros(1, v.shape[1], k.shape[-1], v.shape[-1])
    q, k, v, log_decay, beta = (x[None].float() for x in (q, k, v, log_decay, beta))
    ChunkedKernels().delta_rule_from(state, q, k, v, log_decay, beta)
    return state[0].transpose(0, 1)


def state_space_state(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """[state, H, V]. The inputs are those of `Kernels.state_space` without the rows."""
    state = dt.new_zeros(1, x.shape[1], b.shape[-1], x.shape[-1])
    ChunkedKernels().state_space_from(state, x[None].float(), dt[None], a, b[None], c[None], None)
    return state[0].transpose(0, 1)
