"""Kimi Delta Attention of any shape, on the convolution, scans and cache of vLLM's layer for Ling."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator, MambaStateShapeCalculator
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.models.bailing_moe_v3 import BailingMoeV3KimiDeltaAttention
from vllm.model_executor.utils import set_weight_attrs
from vllm.third_party.flash_linear_attention.ops.kda import FusedRMSNormGated
from vllm.v1.kv_cache_interface import MambaSpec

from primus_hybrid_vllm import loading
from primus_hybrid_vllm.attention import PLAIN, pad_heads
from primus_hybrid_vllm.config import settings_of
from primus_hybrid_vllm.settings import Settings


class GateProjection(nn.Module):
    """One matrix, or two with the rank of a value head between them."""

    def __init__(self, s: Settings, width: int, bias: bool, prefix: str) -> None:
        super().__init__()
        inner = s.linear_value_head_dim if s.kda_two_stage_gates else s.hidden_size
        self.down = None
        if s.kda_two_stage_gates:
            self.down = ReplicatedLinear(s.hidden_size, inner, **PLAIN, prefix=f"{prefix}.down")
        self.up = ColumnParallelLinear(inner, width, bias=bias, return_bias=False, prefix=f"{prefix}.up")

    def forward(self, x: Tensor) -> Tensor:
        return self.up(x if self.down is None else self.down(x))

    def slots(self, letter: str) -> loading.Slots:
        if self.down is None:
            return loading.linear(f"{letter}_proj", self.up)
        return loading.linear(f"{letter}_a_proj", self.down) | loading.linear(f"{letter}_b_proj", self.up)


class KimiDeltaAttention(BailingMoeV3KimiDeltaAttention):
    """The kernels want a key head for each value head, and both of one size.

    So the matrices keep their trained shapes, and their outputs are repeated and padded with zeros.
    """

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        s = settings_of(vllm_config)
        heads, size = s.linear_num_value_heads, s.kda_head_size
        padded = SimpleNamespace(
            hidden_size=s.hidden_size,
            num_attention_heads=heads,
            head_dim=size,
            short_conv_kernel_size=s.linear_conv_kernel_dim,
            kda_safe_gate=s.kda_safe_gate,
            kda_lower_bound=s.kda_lower_bound,
            no_kda_lora=True,
            rms_norm_eps=s.linear_epsilon,
        )
        super().__init__(
            padded, prefix=prefix, model_config=vllm_config.model_config, cache_config=vllm_config.cache_config
        )
        # Of that layer, its scan reads only the convolutions, the head counts and the cache. The rest is replaced.
        self.key_size, self.value_size = s.linear_key_head_dim, s.linear_value_head_dim
        self.key_copies = heads // s.linear_num_key_heads
        self.largest_beta = 2.0 if s.linear_allow_neg_eigval else 1.0
        keys, values, decays = s.linear_num_key_heads * self.key_size, heads * self.value_size, heads * self.key_size
        self.widths = [keys, keys, values, heads]
        self.qkvb_proj = MergedColumnParallelLinear(s.hidden_size, self.widths, **PLAIN, prefix=f"{prefix}.qkvb_proj")
        self.f_proj = GateProjection(s, decays, False, f"{prefix}.f_proj")
        self.g_proj = GateProjection(s, values, s.kda_gate_bias, f"{prefix}.g_proj")
        self.A_log, self.dt_bias = self._by_head(heads), self._by_head(decays)
        # The kernels divide the output by the root of the padded key size.
        # This epsilon undoes that, because norm(c * x, c**2 * eps) = norm(x, eps).
        epsilon = s.linear_epsilon * self.key_size / size
        self.o_norm = FusedRMSNormGated(self.value_size, eps=epsilon, activation="sigmoid")
        self.o_proj = RowParallelLinear(values, s.hidden_size, **PLAIN, prefix=f"{prefix}.o_proj")

    def _by_head(self, size: int) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(size // self.tp_size, dtype=torch.float32))
        set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
        return parameter

    def _for_kernels(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Each is [rows, heads x channels], before and after."""
        q, k = (x.unflatten(-1, (-1, self.key_size)) for x in (q, k))
        if self.key_copies > 1:
            q, k = (x.repeat_interleave(self.key_copies, 1) for x in (q, k))
        return [pad_heads(x, self.head_dim).flatten(1) for x in (q, k, v.unflatten(-1, (-1, self.value_size)))]

    def _log_decay(self, x: Tensor) -> Tensor:
        step = (self.f_proj(x).float() + self.dt_bias).unflatten(-1, (-1, self.key_size))
        rate = self.A_log.exp()[:, None]
        log_decay = self.lower_bound * torch.sigmoid(rate * step) if self.safe_gate else -rate * F.softplus(step)
        return pad_heads(log_decay, self.head_dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, beta = self.qkvb_proj(x).split([width // self.tp_size for width in self.widths], -1)
        beta = self.largest_beta * beta.float().sigmoid()
        mixed = x.new_zeros(1, x.shape[0], self.local_num_heads, self.head_dim)
        q, k, v = self._for_kernels(q, k, v)
        torch.ops.vllm.bailing_v3_kda_attention(q, k, v, self._log_decay(x)[None], beta[None], mixed, self.prefix)
        gate = self.g_proj(x).unflatten(-1, (-1, self.value_size))
        return self.o_proj(self.o_norm(mixed[0, ..., : self.value_size].contiguous(), gate).flatten(1))

    def _load_convolutions(self, joined: Tensor) -> None:
        by_tap = self._for_kernels(*joined[:, 0].T.split(self.widths[:3], -1))
        for convolution, taps in zip((self.q_conv1d, self.k_conv1d, self.v_conv1d), by_tap, strict=True):
            convolution.weight.weight_loader(convolution.weight, taps.T[:, None])

    def slots(self) -> loading.Slots:
        decay = self.f_proj.slots("f") | {
            "A_log": loading.into(self.A_log, [self.num_heads]),
            "dt_bias": loading.into(self.dt_bias, [self.num_heads * self.key_size]),
        }
        return {
            **loading.fused(("q_proj", "k_proj", "v_proj", "b_proj"), self.qkvb_proj),
            "conv1d.weight": loading.Slot((sum(self.widths[:3]), 1, self.conv_size), self._load_convolutions),
            **loading.prefixed("forget_gate", decay),
            **self.g_proj.slots("g"),
            **loading.norm("o_norm", self.o_norm),
            **loading.linear("o_proj", self.o_proj),
        }

    @staticmethod
    def state_spec(vllm_config: VllmConfig) -> MambaSpec:
        s, ranks = settings_of(vllm_config), vllm_config.parallel_config.tensor_parallel_size
        shapes = MambaStateShapeCalculator.kda_state_shape(
            ranks, s.linear_num_value_heads, s.kda_head_size, conv_kernel_size=s.linear_conv_kernel_dim
        )
        dtypes = MambaStateDtypeCalculator.kda_state_dtype(
            vllm_config.model_config.dtype, vllm_config.cache_config.mamba_cache_dtype
        )
        return MambaSpec(shapes=shapes, dtypes=dtypes, block_size=-1)
