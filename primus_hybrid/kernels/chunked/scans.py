"""The pass that carries a state from chunk to chunk, with its gradient. It serves the delta rule and Mamba2.

There are N chunks of C tokens, B rows, and G groups of R heads that share their readers and writers. A token reads
the state I times: with q, and under the delta rule also with k. A chunk does all its work before the next begins, in
buffers that stay in the cache, so each operand crosses the memory bus once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_FROM_START = 4
"""The place of `from_start` among the arguments of `Scan`."""


def by_chunk(x: Tensor, groups: int, chunk: int) -> Tensor:
    """[B, S, H, D] as the view [N, B, G, R, C, D]."""
    return x.unflatten(2, (groups, -1)).unflatten(1, (-1, chunk)).permute(1, 0, 3, 4, 2, 5)


class _Buffers:
    """Each comes as a batch of matrices for the products, and as a view [B, G, R, C, ..., V] of the same values.

    `leading` is the shape of any dimensions before those.
    """

    def __init__(self, scores: Tensor, v: Tensor) -> None:
        _, self.rows, self.groups, self.heads, self.chunk, *_ = scores.shape
        self.like, self.width = v, v.shape[-1]

    def by_head(self, *reads: int, leading: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
        """Matrices [B G R, C I, V]."""
        values = self.like.new_empty(*leading, self.rows, self.groups, self.heads, self.chunk, *reads, self.width)
        return values.view(*leading, self.rows * self.groups * self.heads, -1, self.width), values

    def by_group(self, *reads: int, leading: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
        """Matrices [B G, C I, R V]."""
        values = self.like.new_empty(*leading, self.rows, self.groups, self.chunk, *reads, self.heads, self.width)
        matrices = values.view(*leading, self.rows * self.groups, -1, self.heads * self.width)
        return matrices, values.movedim(-2, len(leading) + 2)


def _for_each_chunk(buffer: Tensor, chunks: int) -> Tensor:
    """A buffer of [1, ...] serves all chunks in turn, where the backward pass does not need it."""
    return buffer.expand(chunks, *buffer.shape[1:])


def _state_matrices(states: Tensor) -> Tensor:
    """[..., B, G, K, R, V] as [..., B G, K, R V]."""
    return states.flatten(-2).flatten(-4, -3)


class Scan(torch.autograd.Function):
    """For a chunk that begins with the state S, and has the values v:

    ```text
    u   = v, or under the delta rule the solution of (I + k_scores) u = v - from_start (k_readers S)
    out = from_start (q_readers S) + q_scores u
    S   = total S + writers^T (to_end u)
    ```

    - `readers` [N, B, G, C, I, K] and `writers` [N, B, G, C, K]
    - `scores` [N, B, G, R, C, I, C]. Only the strict lower triangle of `k_scores` is read
    - `from_start` and `to_end` [N, B, G, R, C, 1], and `total` [N, B, G, K or 1, R, 1]
    - `v` and the result [B, S, H, V]
    - `carried` [B, H, K, V] is the first state, and is overwritten with the last. Without it the first is 0, and only
      then is there a gradient
    """

    @staticmethod
    def forward(ctx: Any, carried: Tensor | None, *operands: Tensor) -> Tensor:
        readers, writers, scores, from_start, to_end, total, v = operands
        buffers, keeps = _Buffers(scores, v), any(ctx.needs_input_grad)
        chunks, rows, groups, heads, chunk, reads, _ = scores.shape
        inverse = None
        if reads == 2:
            identity = torch.eye(chunk, dtype=v.dtype, device=v.device)
            k_scores = scores[..., 1, :].flatten(1, 3)
            inverse = torch.linalg.solve_triangular(k_scores, identity, upper=False, unitriangular=True)
        states = v.new_empty(chunks if keeps else 1, rows, groups, readers.shape[-1], heads, v.shape[-1])
        if carried is None:
            states[0] = 0
        else:
            carried = carried.unflatten(1, (groups, heads)).transpose(2, 3)
            states[0] = carried
        reads_kept = buffers.by_group(reads, leading=(chunks if ctx.needs_input_grad[_FROM_START] else 1,))
        u_kept = buffers.by_head(leading=(chunks if keeps else 1,))
        states, read_matrices, read, u_matrices, u = (
            _for_each_chunk(buffer, chunks) for buffer in (states, *reads_kept, *u_kept)
        )
        work_matrices, work = buffers.by_head()
        written_matrices, written = buffers.by_group()
        out = v.new_empty(v.shape)

        v_by_chunk, out_by_chunk = by_chunk(v, groups, chunk), by_chunk(out, groups, chunk)
        reader_matrices, writer_matrices = readers.flatten(3, 4).flatten(1, 2), writers.flatten(1, 2).mT
        state_matrices, q_scores = _state_matrices(states), scores[..., 0, :].flatten(1, 3)
        q_read, k_read = read[..., 0, :], read[..., -1, :]
        for n in range(chunks):
            torch.bmm(reader_matrices[n], state_matrices[n], out=read_matrices[n])
            if inverse is None:
                u[n].copy_(v_by_chunk[n])
            else:
                torch.addcmul(v_by_chunk[n], k_read[n], from_start[n], value=-1, out=work)
                torch.bmm(inverse[n], work_matrices, out=u_matrices[n])
            torch.bmm(q_scores[n], u_matrices[n], out=work_matrices)
            torch.addcmul(work, q_read[n], from_start[n], out=out_by_chunk[n])
            if n + 1 < chunks or carried is not None:
                following = min(n + 1, chunks - 1)
                torch.mul(u[n], to_end[n], out=written)
                torch.mul(states[n], total[n], out=states[following])
                state_matrices[following].baddbmm_(writer_matrices[n], written_matrices)
        if carried is not None:
            carried.copy_(states[-1])
        ctx.save_for_backward(*operands[:6], inverse, states, read, u)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        readers, writers, scores, from_start, to_end, total, inverse, states, read, u = ctx.saved_tensors
        buffers = _Buffers(scores, d_out)
        chunks, _, groups, _, chunk, reads, _ = scores.shape
        d_readers, d_writers, d_scores, d_to_end, d_total, d_v = (
            x.new_empty(x.shape) for x in (readers, writers, scores, to_end, total, d_out)
        )
        d_from_start = d_out.new_empty(*scores.shape[:-1]) if ctx.needs_input_grad[_FROM_START] else None
        d_state = d_out.new_zeros(states.shape[1:])
        state_work = torch.empty_like(d_state)
        # Of what the state and the chunk's earlier tokens give a reader: the output, and what is taken from v.
        d_found_matrices, d_found = buffers.by_head(reads)
        d_read_matrices, d_read = buffers.by_group(reads)
        d_u_matrices, d_u = buffers.by_head()
        work_matrices, work = buffers.by_head()
        group_work_matrices, group_work = buffers.by_group()

        d_out_by_chunk, d_v_by_chunk = by_chunk(d_out, groups, chunk), by_chunk(d_v, groups, chunk)
        d_q_found, d_k_found = d_found[..., 0, :], d_found[..., -1, :]
        d_q_found_matrices = d_q_found.flatten(0, 2)
        reader_matrices, d_reader_matrices = (x.flatten(3, 4).flatten(1, 2) for x in (readers, d_readers))
        writer_matrices, d_writer_matrices = writers.flatten(1, 2), d_writers.flatten(1, 2)
        state_matrices, d_state_matrices = _state_matrices(states).mT, _state_matrices(d_state)
        q_scores, d_score_matrices = scores[..., 0, :].flatten(1, 3).mT, d_scores.flatten(4, 5).flatten(1, 3)
        u_matrices, from_start = u.flatten(1, 3).mT, from_start[..., None]
        shared = (2, 4) if total.shape[3] == 1 else (4,)
        for gradient in (d_writers, d_to_end, d_total):  # Nothing reads the state after the last chunk.
            gradient[-1] = 0
        for n in reversed(range(chunks)):
            d_q_found.copy_(d_out_by_chunk[n])
            torch.bmm(q_scores[n], d_q_found_matrices, out=d_u_matrices)
            if n + 1 < chunks:
                torch.mul(u[n], to_end[n], out=group_work)
                torch.bmm(group_work_matrices, d_state_matrices.mT, out=d_writer_matrices[n])
                torch.bmm(writer_matrices[n], d_state_matrices, out=group_work_matrices)
                d_u.addcmul_(group_work, to_end[n])
                torch.sum(group_work.mul_(u[n]), -1, keepdim=True, out=d_to_end[n])
                torch.sum(torch.mul(states[n], d_state, out=state_work), shared, keepdim=True, out=d_total[n])
                d_state.mul_(total[n])
            if inverse is None:
                d_v_by_chunk[n].copy_(d_u)
            else:
                torch.bmm(inverse[n].mT, d_u_matrices, out=work_matrices)
                d_v_by_chunk[n].copy_(work)
                torch.neg(work, out=d_k_found)
            torch.bmm(d_found_matrices, u_matrices[n], out=d_score_matrices[n])
            torch.mul(d_found, from_start[n], out=d_read)
            torch.bmm(d_read_matrices, state_matrices[n], out=d_reader_matrices[n])
            d_state_matrices.baddbmm_(reader_matrices[n].mT, d_read_matrices)
            if d_from_start is not None:
                torch.sum(d_found.mul_(read[n]), -1, out=d_from_start[n])
        if inverse is not None:
            d_scores[..., 1, :].mul_(d_out.new_ones(chunk, chunk).tril_(-1))
        d_from_start = None if d_from_start is None else d_from_start.sum(-1, keepdim=True)
        return None, d_readers, d_writers, d_scores, d_from_start, d_to_end, d_total, d_v
