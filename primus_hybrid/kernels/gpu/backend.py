"""The GPU back end: FLA's Triton kernels, a few of our own, and torch's fused attention and grouped products."""

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.layernorm import rms_norm
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.kda import chunk_kda
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor
from torch.distributed import ProcessGroup

from primus_hybrid.compat import fla_quirks
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.cross_entropy import linear_cross_entropy
from primus_hybrid.kernels.documents import Documents
from primus_hybrid.kernels.fp8 import Fp8Linear
from primus_hybrid.kernels.gpu.convolution import ConvSplit
from primus_hybrid.kernels.gpu.experts import grouped_linear
from primus_hybrid.kernels.gpu.fp8 import TritonFp8
from primus_hybrid.kernels.gpu.gates import LogDecay, ScaleHeads
from primus_hybrid.kernels.gpu.norms import AddNorm, NormThenGate
from primus_hybrid.kernels.gpu.rope import Rotate
from primus_hybrid.kernels.gpu.softmax import FusedSoftmax, TritonSoftmax
from primus_hybrid.kernels.gpu.swiglu import SwiGLU
from primus_hybrid.kernels.interface import GateActivation

FLA_CHUNK = 64
STRONGEST_DECAY = -18.0
"""FLA subtracts running sums of the log-decay, so one huge term costs its neighbours their precision. The exponential
of this floor is already below fp32's rounding."""


def _require_32_bit_offsets(what: str, elements: int) -> None:
    if elements >= 2**31:
        raise UserError(
            f"One micro-batch gives {what} {elements:,} elements, and FLA's kernels can return wrong values from "
            f"{2**31:,} on. Lower micro_batch_size, or split long sequences with context_parallel_size."
        )


def _require_small_scan(v: Tensor, key_dim: int, documents: Documents) -> None:
    rows, length, heads, value_dim = v.shape
    chunks = rows * length // FLA_CHUNK + len(documents.host_offsets) - 1
    per_head = max(rows * length * max(key_dim, value_dim, FLA_CHUNK), chunks * key_dim * value_dim)
    _require_32_bit_offsets("a recurrent layer", heads * per_head)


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
        # Never inside FLA's kernels: that mode has given NaN gradients on ROCm.
        rates = a_log.exp()[:, None].expand(x.shape[-2:]).flatten()
        return LogDecay.apply(x, rates.contiguous(), dt_bias.contiguous(), lower_bound)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, unit: bool = False
    ) -> Tensor:
        _require_small_scan(v, k.shape[-1], documents)
        # A 16-bit KDA run skips the floor: it would copy the layer's largest tensor to gain less than it rounds away.
        if log_decay.dim() == 3 or v.dtype == torch.float32:
            log_decay = log_decay.clamp(min=STRONGEST_DECAY)
        scan = chunk_kda if log_decay.dim() == 4 else chunk_gated_delta_rule
        inputs = _end_to_end(documents, q, k, v, log_decay, beta)
        settings = {"use_qk_l2norm_in_kernel": not unit, "disable_recompute": self.keep_states}
        return scan(*inputs, **settings, **_boundaries(documents))[0].view(v.shape)

    def state_space(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, documents: Documents
    ) -> Tensor:
        _require_small_scan(x, b.shape[-1], documents)
        x = x.contiguous()
        b, c = (y[:, :, :, None].expand(-1, -1, -1, x.shape[2] // y.shape[2], -1).flatten(2, 3) for y in (b, c))
        log_decay, scan = (dt * a).clamp(min=STRONGEST_DECAY), chunk_simple_gla
        if self.broadcast_decay:
            log_decay, scan = log_decay[..., None].expand_as(b), chunk_gla
        inputs = _end_to_end(documents, c, b, ScaleHeads.apply(x, dt, None), log_decay)
        out = scan(*inputs, scale=1.0, **_boundaries(documents))[0]
        return ScaleHeads.apply(x, d.expand_as(dt), out.view(x.shape))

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

    def swiglu(self, x: Tensor, limit: float | None = None) -> Tensor:
        # The routed experts' tokens come as a matrix, and their products are not in FP8.
        return SwiGLU.apply(x.contiguous(), limit, self.fp8 if x.dim() > 2 else None)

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
