"""The GPU back end: FLA's Triton kernels, a few of our own, and torch's fused attention and grouped products."""

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import rms_norm
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor
from torch.distributed import ProcessGroup

from primus_hybrid.compat import fla_quirks
from primus_hybrid.compat.fla_kda import SAFE_GATE_BOUND, KdaScan, kda_from
from primus_hybrid.compat.fla_quirks import CHUNK
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.cross_entropy import linear_cross_entropy
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.fp8 import Fp8Linear
from primus_hybrid.kernels.gpu.convolution import ConvSplit
from primus_hybrid.kernels.gpu.decay import STRONGEST_DECAY, LogDecay
from primus_hybrid.kernels.gpu.experts import grouped_linear
from primus_hybrid.kernels.gpu.fp8 import TritonFp8
from primus_hybrid.kernels.gpu.kda import GatedKda, Kda
from primus_hybrid.kernels.gpu.mamba import ScaleHeads, SkipGateNorm, SpreadGroups
from primus_hybrid.kernels.gpu.norms import AddNorm, NormThenGate
from primus_hybrid.kernels.gpu.rope import Rotate
from primus_hybrid.kernels.gpu.softmax import FusedSoftmax, TritonSoftmax
from primus_hybrid.kernels.gpu.swiglu import FusedSwiGLU
from primus_hybrid.kernels.interface import GateActivation
from primus_hybrid.kernels.reference import share_heads


def _require_32_bit_offsets(what: str, elements: int) -> None:
    if elements >= 2**31:
        raise UserError(
            f"One micro-batch gives {what} {elements:,} elements, and FLA's kernels can return wrong values from "
            f"{2**31:,} on. Lower micro_batch_size, or split long sequences with context_parallel_size."
        )


def _require_small_scan(v: Tensor, key_dim: int) -> None:
    """The states do not count, although many documents make them the largest tensor: their offsets have 64 bits."""
    rows, length, heads, value_dim = v.shape
    _require_32_bit_offsets("a recurrent layer", rows * length * heads * max(key_dim, value_dim, CHUNK))


def _rates(a_log: Tensor, x: Tensor) -> Tensor:
    """Of each channel of x [B, S, H, K]."""
    return a_log.exp()[:, None].expand(x.shape[-2:]).flatten().contiguous()


def _unit_length(q: Tensor, k: Tensor, unit: bool) -> tuple[Tensor, Tensor]:
    return (q, k) if unit else (l2norm(q.contiguous()), l2norm(k.contiguous()))


def _end_to_end(documents: Documents, *tensors: Tensor) -> tuple[Tensor, ...]:
    """FLA takes packed documents as one long row."""
    return tuple(x.flatten(0, 1)[None] for x in tensors) if documents.packed else tensors


def _boundaries(documents: Documents) -> dict[str, Tensor]:
    return fla_quirks.boundaries(documents.offsets, documents.host_offsets) if documents.packed else {}


class FlaKernels(ChunkedKernels):
    """Attention is the chunked back end's, which already runs torch's fused kernels."""

    name = "fla"

    def __init__(self, broadcast_decay: bool | None = None, keep_states: bool = False) -> None:
        self.broadcast_decay = fla_quirks.scalar_decay_is_miscompiled() if broadcast_decay is None else broadcast_decay
        """Run Mamba2 through the kernels for one decay a channel: the same function, with more time and memory."""
        self.keep_states = keep_states
        fla_quirks.keep_running_sums_from_waiting()

    def fuses(self, fusion: str) -> bool:
        return fusion not in self.unfused

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        _require_32_bit_offsets("a convolution", x.shape[0] * x.shape[1] * max(x.shape[2], x.stride(1)))
        (tokens,) = _end_to_end(documents, x)
        return causal_conv1d(tokens, weight, bias, activation="silu", **_boundaries(documents))[0].view(x.shape)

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
        return ConvSplit.apply(x, weight, bias, widths, head_dim, copies, documents.positions)

    def log_decay(self, x: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> Tensor:
        return LogDecay.apply(x, _rates(a_log, x), dt_bias.contiguous(), lower_bound)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        _require_small_scan(v, k.shape[-1])
        # A 16-bit KDA run skips the floor: it would copy the layer's largest tensor to gain less than it rounds away.
        if log_decay.dim() == 3 or v.dtype == torch.float32:
            log_decay = log_decay.clamp(min=STRONGEST_DECAY)
        if log_decay.dim() == 4:
            inputs = _end_to_end(documents, *_unit_length(q, k, unit), v, log_decay, beta)
            scan = KdaScan.over(_boundaries(documents), safe_gate=False, keep_states=self.keep_states)
            return Kda.apply(*inputs, scan).view(v.shape)
        inputs = _end_to_end(documents, q, k, v, log_decay, beta)
        settings = {"use_qk_l2norm_in_kernel": not unit, "disable_recompute": self.keep_states}
        return chunk_gated_delta_rule(*inputs, **settings, **_boundaries(documents))[0].view(v.shape)

    def kda(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        x: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        lower_bound: float | None,
        beta: Tensor,
        documents: Documents,
        unit: bool = False,
    ) -> Tensor:
        # The decay is never FLA's own: that has given NaN gradients on ROCm.
        _require_small_scan(v, k.shape[-1])
        inputs = _end_to_end(documents, *_unit_length(q, k, unit), v, x, beta)
        decay = _rates(a_log, x), dt_bias.contiguous(), documents.chunk_edges(CHUNK), lower_bound
        safe_gate = lower_bound is not None and lower_bound >= SAFE_GATE_BOUND
        scan = KdaScan.over(_boundaries(documents), safe_gate, self.keep_states)
        return GatedKda.apply(*inputs, *decay, scan).view(v.shape)

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, documents: Documents
    ) -> Tensor:
        return self._state_space(x, dt, a, b, c, d, documents)[0]

    def _state_space(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor | None,
        documents: Documents,
        **states: Tensor | bool,
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the final state if FLA's arguments in `states` ask for it."""
        _require_small_scan(x, b.shape[-1])
        values = x = x.contiguous()
        if self.fuses("mamba"):
            keys, queries = SpreadGroups.apply(b, c, dt)
        else:
            keys, queries = (share_heads(it, x.shape[2]) for it in (b, c))
            values = ScaleHeads.apply(x, dt, None)
        log_decay, scan = (dt * a).clamp(min=STRONGEST_DECAY), chunk_simple_gla
        if self.broadcast_decay:
            log_decay, scan = log_decay[..., None].expand_as(keys), chunk_gla
        inputs = _end_to_end(documents, queries, keys, values, log_decay)
        y, final = scan(*inputs, scale=1.0, **states, **_boundaries(documents))
        y = y.view(x.shape)
        return y if d is None else ScaleHeads.apply(x, d.expand_as(dt), y), final

    @torch.no_grad()
    def delta_rule_from(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, unit: bool = False
    ) -> Tensor:
        if v.shape[1] == 1:
            return super().delta_rule_from(state, q, k, v, log_decay, beta, unit)
        _require_small_scan(v, k.shape[-1])
        inputs = *_unit_length(q, k, unit), v, log_decay.clamp(min=STRONGEST_DECAY), beta
        if log_decay.dim() == 4:
            out, final = kda_from(state, *(x.contiguous() for x in inputs))
        else:
            out, final = chunk_gated_delta_rule(*inputs, initial_state=state, output_final_state=True)
        state.copy_(final)
        return out

    @torch.no_grad()
    def state_space_from(
        self, state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None
    ) -> Tensor:
        if x.shape[1] == 1:
            return super().state_space_from(state, x, dt, a, b, c, d)
        rows = Documents.whole_rows(x.shape[0], x.shape[1], x.device)
        y, final = self._state_space(x, dt, a, b, c, d, rows, initial_state=state, output_final_state=True)
        state.copy_(final)
        return y

    def rotate(self, x: Tensor, table: Tensor, adjacent: bool, documents: Documents) -> Tensor:
        if not self.fuses("rope"):
            return super().rotate(x, table, adjacent, documents)
        return Rotate.apply(x, table, adjacent, documents.positions)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        _require_32_bit_offsets("a norm", x.numel())
        return rms_norm(x, weight, None, eps=eps)

    def add_rms_norm(self, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if not self.fuses("residual"):
            return super().add_rms_norm(x, addend, weight, eps)
        return AddNorm.apply(x, addend, weight, eps, self.fp8)

    def norm_then_gate(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: GateActivation) -> Tensor:
        if self.fuses("gates"):
            return NormThenGate.apply(x, gate, weight, eps, activation == "silu", self.fp8)
        _require_32_bit_offsets("a gated norm", x.numel())
        return rms_norm_gated(x, gate, weight, None, "sigmoid" if activation == "sigmoid" else "swish", eps=eps)

    def gate_then_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int) -> Tensor:
        _require_32_bit_offsets("a gated norm", x.numel())
        return rmsnorm_fn(x, weight, None, gate, eps, group_size=x.shape[-1] // groups, norm_before_gate=False)

    def skip_gate_norm(
        self, y: Tensor, x: Tensor, d: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int
    ) -> Tensor:
        factors = d[:, None].expand(-1, len(weight) // len(d)).flatten()
        return SkipGateNorm.apply(y, x, factors, gate, weight, eps, groups)

    def swiglu(self, x: Tensor, limit: float | None = None) -> Tensor:
        # The routed experts' tokens come as a matrix, and their products are not in FP8.
        return FusedSwiGLU.apply(x.contiguous(), limit, self.fp8 if x.dim() > 2 else None)

    def fp8_linear(self, x: Tensor, weight: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return Fp8Linear.apply(x, weight, rows, dtype, TritonFp8())

    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        return grouped_linear(x, weight, counts, self.unfused)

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
        settings = vocab_size, group, FusedSoftmax if self.fuses("loss") else TritonSoftmax, z_loss, unscaled
        return linear_cross_entropy(hidden, weight, labels, token_weights, *settings)
