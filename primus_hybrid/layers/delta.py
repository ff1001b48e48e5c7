"""The two gated delta rule mixers. KDA decays each key channel at its own rate; Gated DeltaNet decays a whole head."""

import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.kernels import Documents
from primus_hybrid.kernels.interface import GateActivation
from primus_hybrid.kernels.shared_gradient import reshaped
from primus_hybrid.layers.base import LayerContext
from primus_hybrid.layers.norms import normalise_then_gate
from primus_hybrid.layers.state_passing import RecurrentMixer
from primus_hybrid.shapes import DeltaShape, KDAShape


class DeltaMixer(RecurrentMixer):
    gate_activation: GateActivation

    def __init__(self, shape: DeltaShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.key_dim, self.value_dim, self.key_copies = shape.key_dim, shape.value_dim, shape.key_copies
        self.in_widths = [sum(self.widths(*shape.inputs[:3])), *self.widths(*shape.inputs[3:])]
        self.epsilon = context.model.linear_layernorm_epsilon or context.model.layernorm_epsilon
        self.in_proj = self.column(*shape.inputs)
        self.conv = self.parameter("q_conv", "k_conv", "v_conv")
        self.A_log = self.parameter("A_log")
        self.dt_bias = self.parameter("dt_bias")
        self.add_norm("o_norm")
        self.o_proj = self.row("o_proj")

    def scan(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
        """The gated delta rule. `decay` is the input projection's raw output, which this turns into a log-decay."""
        raise NotImplementedError

    @property
    def qk_normalised(self) -> bool:
        """Whether `convolve` has normalised q and k."""
        return self.kernels.fuses("convolution")

    def gate(self, projected: Tensor) -> Tensor:
        """The output gate before its activation, from its part of the input projection."""
        return projected

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        documents = self.scanned(documents)
        qkv, gate, decay, beta = self.project(self.in_proj, x, self.in_widths)
        if self.cp_group.size() > 1 and self.kernels.fuses("gates"):
            # The convolution will keep a copy of its part. Views would keep the whole projection beside it.
            gate, decay = gate.contiguous(), decay.contiguous()
        q, k, v = self.convolve(qkv, self.conv, None, documents, self.key_dim, self.key_copies)
        beta = self.to_heads(beta, documents).float().sigmoid()
        out = self.scan(
            q.unflatten(-1, (-1, self.key_dim)),
            k.unflatten(-1, (-1, self.key_dim)),
            v.unflatten(-1, (-1, self.value_dim)),
            decay,
            2 * beta if self.context.model.linear_allow_neg_eigval else beta,
            documents,
        )
        out = normalise_then_gate(
            self.kernels,
            self.to_tokens(out).unflatten(-1, (-1, self.value_dim)),
            reshaped(self.gate(gate), len(gate), 1, -1, self.value_dim),
            *self.norm_tensors("o_norm", by_head=True),
            self.epsilon,
            self.gate_activation,
        )
        return self.o_proj(out.flatten(-2))[0]


class KDA(DeltaMixer):
    cacheable = True
    gate_activation = "sigmoid"

    def __init__(self, shape: KDAShape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.lower_bound = shape.lower_bound
        self.f_b_proj = self.column("f_b_proj", from_latent=True) if shape.low_rank else None
        self.g_b_proj = self.column("g_b_proj", from_latent=True) if shape.low_rank else None
        self.g_bias = self.parameter("g_bias") if shape.gate_bias else None

    def scan(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
        if self.f_b_proj is not None:
            decay = self.f_b_proj(self.whole_latent(decay))[0]
        decay = self.to_heads(decay, documents).unflatten(-1, (-1, self.key_dim))
        a_log, dt_bias = self.for_own_heads(self.A_log), self.for_own_heads(self.dt_bias)
        if self.kernels.fuses("decay"):
            return self.kernels.kda(
                q, k, v, decay, a_log, dt_bias, self.lower_bound, beta, documents, self.qk_normalised
            )
        log_decay = self.kernels.log_decay(decay, a_log, dt_bias, self.lower_bound)
        return self.kernels.delta_rule(q, k, v, log_decay, beta, documents, self.qk_normalised)

    def gate(self, projected: Tensor) -> Tensor:
        if self.g_b_proj is not None:
            projected = self.g_b_proj(self.whole_latent(projected))[0]
        return projected if self.g_bias is None else projected + self.g_bias


class GDN(DeltaMixer):
    cacheable = True
    gate_activation = "silu"

    def scan(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
        decay = self.to_heads(decay, documents)
        a_log, dt_bias = self.for_own_heads(self.A_log), self.for_own_heads(self.dt_bias)
        if self.kernels.fuses("gates"):
            log_decay = self.kernels.log_decay(decay[..., None], a_log, dt_bias, None).squeeze(-1)
        else:
            log_decay = -a_log.exp() * F.softplus(decay.float() + dt_bias)
        return self.kernels.delta_rule(q, k, v, log_decay, beta, documents, self.qk_normalised)
