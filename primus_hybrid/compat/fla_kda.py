"""KDA's scan, put together from the stages of FLA's `chunk_kda`.

That function picks its kernels by the number of documents and chunks, so a step could launch one that no check has
seen. Here the choice depends only on the GPU and on sizes that a run never changes. The scan also takes the running
sum of the log-decay from its caller, who can then make both in one pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fla import utils
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_bwd_dhu, chunk_gated_delta_rule_fwd_h
from fla.ops.gla.chunk import chunk_gla_fwd_o_gk
from fla.ops.kda.chunk_bwd_h import chunk_kda_bwd_dhu_dv
from fla.ops.kda.chunk_bwd_intra import chunk_kda_bwd_intra
from fla.ops.kda.chunk_bwd_o import chunk_kda_bwd_dAv
from fla.ops.kda.chunk_bwd_wy import chunk_kda_bwd_wy_dqkg
from fla.ops.kda.chunk_fwd_h import chunk_kda_fwd_h_o
from fla.ops.kda.chunk_fwd_intra import chunk_kda_fwd_intra
from fla.ops.kda.chunk_fwd_wy import chunk_kda_fwd_wy
from fla.ops.utils import chunk_local_cumsum, prepare_chunk_indices
from fla.ops.utils.constant import RCP_LN2
from torch import Tensor

from primus_hybrid.compat.fla_quirks import CHUNK
from primus_hybrid.compat.vendor import takes_amd_kernels

SAFE_GATE_BOUND = -5.0
"""FLA's `safe_gate` kernels are right for log-decays down to this. Stronger ones would overflow fp32 in them."""
PROGRAMS_TO_FILL_HOPPER = 256


class Saved(NamedTuple):
    """What the backward pass needs, under FLA's names. It can make all but the first two again."""

    Aqk: Tensor
    Akk: Tensor
    w: Tensor | None = None
    qg: Tensor | None = None
    kg: Tensor | None = None
    v_new: Tensor | None = None
    h: Tensor | None = None


@dataclass(frozen=True)
class KdaScan:
    """All tensors are contiguous, q and k have length 1, and `g` is a `running_sum` of the log-decay."""

    offsets: Tensor | None
    """Of packed documents, which then lie in one row."""
    chunks: Tensor | None
    safe_gate: bool
    keep_states: bool

    @classmethod
    def over(cls, boundaries: dict[str, Tensor], safe_gate: bool, keep_states: bool) -> "KdaScan":
        chunks = prepare_chunk_indices(chunk_size=CHUNK, **boundaries) if boundaries else None
        return cls(boundaries.get("cu_seqlens"), chunks, safe_gate, keep_states)

    @property
    def _documents(self) -> dict[str, Tensor | None]:
        return {"cu_seqlens": self.offsets, "chunk_indices": self.chunks}

    def running_sum(self, log_decay: Tensor) -> Tensor:
        """Along each chunk, as a logarithm to base 2."""
        return chunk_local_cumsum(log_decay, CHUNK, scale=RCP_LN2, **self._documents)

    def running_sum_backward(self, d_g: Tensor) -> Tensor:
        return chunk_local_cumsum(d_g, CHUNK, reverse=True, **self._documents)

    @staticmethod
    def _can_fuse(q: Tensor) -> bool:
        """Whether to take the kernels that join a pass over the states with the next. They pay off on Hopper."""
        return utils.IS_NVIDIA_HOPPER and not takes_amd_kernels() and q.itemsize == 2 and q.shape[-1] <= 128

    def _fuses_backward(self, q: Tensor, v: Tensor) -> bool:
        """With wide keys, that kernel needs many documents to fill the GPU. Packed rows are taken to have them."""
        rows, _, heads, value_dim = v.shape
        fills_the_gpu = self.offsets is not None or rows * heads * value_dim // 32 >= PROGRAMS_TO_FILL_HOPPER
        return self._can_fuse(q) and (q.shape[-1] <= 64 or fills_the_gpu)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Saved]:
        scale, documents = q.shape[-1] ** -0.5, self._documents
        fused = self._can_fuse(q) and not self.keep_states
        settings = {"scale": scale, "safe_gate": self.safe_gate, "disable_recompute": fused or self.keep_states}
        w, u, qg, kg, Aqk, Akk = chunk_kda_fwd_intra(q=q, k=k, v=v, gk=g, beta=beta, **settings, **documents)
        if fused:
            out, _ = chunk_kda_fwd_h_o(q=qg, k=kg, w=w, u=u, Aqk=Aqk, gk=g, scale=scale, cu_seqlens=self.offsets)
            return out, Saved(Aqk, Akk)
        h, v_new, _ = chunk_gated_delta_rule_fwd_h(k=kg, w=w, u=u, gk=g, **documents)
        out = chunk_gla_fwd_o_gk(q=q, v=v_new, g=g, A=Aqk, h=h, scale=scale, **documents)
        return out, Saved(Aqk, Akk, w, qg, kg, v_new, h) if self.keep_states else Saved(Aqk, Akk)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, saved: Saved, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The gradients of q, k, v, g and beta. That of g is for the natural logarithm."""
        scale, documents = q.shape[-1] ** -0.5, self._documents
        Aqk, Akk, w, qg, kg, v_new, h = saved
        if not self.keep_states:
            w, u, qg, kg = chunk_kda_fwd_wy(q=q, k=k, v=v, beta=beta, A=Akk, gk=g, **documents)
            h, v_new, _ = chunk_gated_delta_rule_fwd_h(k=kg, w=w, u=u, gk=g, **documents)
            del u

        common = {"scale": scale, "do": d_out, **documents}
        fused = self._fuses_backward(q, v)
        if fused:
            dh, _, dv = chunk_kda_bwd_dhu_dv(q=qg, k=kg, w=w, Aqk=Aqk, gk=g, **common)
            dAqk = g.new_empty(Aqk.shape)
        else:
            dAqk, dv = chunk_kda_bwd_dAv(q=q, k=k, v=v_new, A=Aqk, **common)
            dh, _, dv = chunk_gated_delta_rule_bwd_dhu(q=qg, k=kg, w=w, dv=dv, gk=g, **common)
        del w, qg, kg

        inputs = {"q": q, "k": k, "g": g, "beta": beta}
        dq, dk, dv, d_beta, d_g, dAkk = chunk_kda_bwd_wy_dqkg(
            **inputs, v=v, v_new=v_new, A=Akk, h=h, dh=dh, dv=dv, dAqk=dAqk if fused else None, **common
        )
        del v_new, h, dh

        key_heads, heads = q.shape[2], v.shape[2]
        so_far = {"dAqk": dAqk, "dAkk": dAkk, "dq": dq, "dk": dk, "db": d_beta, "dg": d_g}
        settings = {"safe_gate": self.safe_gate, "output_dtype": q.dtype if heads == key_heads else None}
        dq, dk, d_beta, d_g = chunk_kda_bwd_intra(**inputs, **so_far, **settings, **documents)
        if heads > key_heads:
            dq, dk = (x.unflatten(2, (key_heads, -1)).sum(3) for x in (dq, dk))
        return dq, dk, dv, d_g, d_beta


def kda_from(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the final state of whole rows that begin with `state`, by the kernels that suit every GPU."""
    scale, g = q.shape[-1] ** -0.5, chunk_local_cumsum(log_decay, CHUNK, scale=RCP_LN2)
    w, u, _, kg, Aqk, _ = chunk_kda_fwd_intra(q=q, k=k, v=v, gk=g, beta=beta, scale=scale, safe_gate=False)
    h, v_new, final = chunk_gated_delta_rule_fwd_h(k=kg, w=w, u=u, gk=g, initial_state=state, output_final_state=True)
    return chunk_gla_fwd_o_gk(q=q, v=v_new, g=g, A=Aqk, h=h, scale=scale), final
