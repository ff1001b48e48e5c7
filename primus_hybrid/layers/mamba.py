"""The Mamba2 mixer."""

import torch.nn.functional as F
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor

from primus_hybrid.kernels import Documents
from primus_hybrid.layers.base import LayerContext
from primus_hybrid.layers.state_passing import RecurrentMixer
from primus_hybrid.shapes import Mamba2Shape


class Mamba2(RecurrentMixer):
    cacheable = True

    def __init__(self, shape: Mamba2Shape, context: LayerContext) -> None:
        super().__init__(shape, context)
        self.shape = shape
        self.epsilon = context.model.mamba_layernorm_epsilon or context.model.layernorm_epsilon
        convolved = sum(self.widths("x_proj", "B_proj", "C_proj"))
        self.in_widths = [*self.widths("z_proj"), convolved, *self.widths("dt_proj")]
        self.in_proj = self.column("z_proj", "x_proj", "B_proj", "C_proj", "dt_proj")
        self.conv = self.parameter("x_conv", "B_conv", "C_conv")
        self.conv_bias = self.parameter("x_conv_bias", "B_conv_bias", "C_conv_bias")
        self.A_log = self.parameter("A_log")
        self.dt_bias = self.parameter("dt_bias")
        self.D = self.parameter("D")
        self.o_norm = self.parameter("o_norm")
        self.o_proj = self.row("o_proj")

    def _whole_group(self, x: Tensor) -> Tensor:
        """All channels of the one group's B or C, of which each rank convolved a share."""
        for group, ranks in ((self.cp_group, self.head_ranks), (self.tp_group, self.tp_group.size())):
            if ranks > 1:
                x = all_gather_last_dim_from_tensor_parallel_region(x, group)
        return x

    def forward(self, x: Tensor, documents: Documents) -> Tensor:
        documents = self.scanned(documents)
        z, xbc, dt = self.project(self.in_proj, x, self.in_widths)
        x, b, c = self.convolve(xbc, self.conv, self.conv_bias, documents)
        if self.shape.groups == 1:
            b, c = self._whole_group(b), self._whole_group(c)
        groups = self.shape.groups // self.tp_group.size()
        # The norm can add the skip only if it sees the scan's own tokens, and whole groups.
        norm_adds_skip = self.kernels.fuses("mamba") and self.head_ranks == 1 and groups > 0
        y = self.kernels.state_space(
            x.unflatten(-1, (-1, self.shape.head_dim)),
            F.softplus(self.to_heads(dt, documents).float() + self.for_own_heads(self.dt_bias)),
            -self.for_own_heads(self.A_log).exp(),
            b.unflatten(-1, (-1, self.shape.state)),
            c.unflatten(-1, (-1, self.shape.state)),
            None if norm_adds_skip else self.for_own_heads(self.D),
            documents,
        )
        y, eps = self.to_tokens(y), self.epsilon
        if norm_adds_skip:
            y = self.kernels.skip_gate_norm(y, self.to_tokens(x), self.D, z, self.o_norm, eps, groups)
        elif groups:
            y = self.kernels.gate_then_norm(y, z, self.o_norm, eps, groups)
        else:
            y = self.norm_across_ranks(y * F.silu(z), self.o_norm, eps)
        return self.o_proj(y)[0]
