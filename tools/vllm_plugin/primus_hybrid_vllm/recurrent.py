"""Gated DeltaNet and Mamba2, which are vLLM's own layers as they are."""

from types import SimpleNamespace

from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator, MambaStateShapeCalculator
from vllm.v1.kv_cache_interface import MambaSpec

from primus_hybrid_vllm import loading
from primus_hybrid_vllm.config import settings_of


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        s = settings_of(vllm_config)
        linear = {name: value for name, value in vars(s).items() if name.startswith("linear_")}
        config = SimpleNamespace(**linear, hidden_size=s.hidden_size, hidden_act="silu", rms_norm_eps=s.linear_epsilon)
        super().__init__(config, vllm_config, prefix)

    def slots(self) -> loading.Slots:
        hidden, heads, qkvz = self.hidden_size, self.num_v_heads, self.in_proj_qkvz.weight
        return {
            "in_proj_qkv.weight": loading.into(qkvz, (self.conv_dim, hidden), (0, 1, 2)),
            "in_proj_z.weight": loading.into(qkvz, (self.value_dim, hidden), 3),
            **loading.fused(("in_proj_b", "in_proj_a"), self.in_proj_ba),
            "conv1d.weight": loading.into(self.conv1d.weight, (self.conv_dim, 1, self.conv_kernel_size)),
            "A_log": loading.into(self.A_log, [heads]),
            "dt_bias": loading.into(self.dt_bias, [heads]),
            **loading.norm("norm", self.norm),
            **loading.linear("out_proj", self.out_proj),
        }

    @staticmethod
    def state_spec(vllm_config: VllmConfig) -> MambaSpec:
        s, cache = settings_of(vllm_config), vllm_config.cache_config
        shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(
            vllm_config.parallel_config.tensor_parallel_size,
            s.linear_num_key_heads,
            s.linear_num_value_heads,
            s.linear_key_head_dim,
            s.linear_value_head_dim,
            s.linear_conv_kernel_dim,
        )
        dtypes = MambaStateDtypeCalculator.gated_delta_net_state_dtype(
            vllm_config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
        )
        return MambaSpec(shapes=shapes, dtypes=dtypes, block_size=-1)


class Mamba2(MambaMixer2):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        s = settings_of(vllm_config)
        super().__init__(
            hidden_size=s.hidden_size,
            ssm_state_size=s.mamba_state_dim,
            conv_kernel_size=s.linear_conv_kernel_dim,
            intermediate_size=s.mamba_heads * s.mamba_head_dim,
            use_conv_bias=True,
            use_bias=False,
            n_groups=s.mamba_num_groups,
            num_heads=s.mamba_heads,
            head_dim=s.mamba_head_dim,
            rms_norm_eps=s.mamba_layernorm_epsilon or s.layernorm_epsilon,
            model_config=vllm_config.model_config,
            cache_config=vllm_config.cache_config,
            prefix=prefix,
        )

    def slots(self) -> loading.Slots:
        inner, heads = self.intermediate_size, self.num_heads
        # Not `conv_dim`, which counts a copy of a single group for each rank.
        convolved = inner + 2 * self.model_n_groups * self.ssm_state_size
        return {
            "in_proj.weight": loading.into(self.in_proj.weight, (inner + convolved + heads, self.in_proj.input_size)),
            "conv1d.weight": loading.into(self.conv1d.weight, (convolved, 1, self.conv_kernel_size)),
            "conv1d.bias": loading.into(self.conv1d.bias, [convolved]),
            "A_log": loading.into(self.A, [heads]),
            "dt_bias": loading.into(self.dt_bias, [heads]),
            "D": loading.into(self.D, [heads]),
            "norm.weight": loading.into(self.norm.weight, [inner]),
            **loading.linear("out_proj", self.out_proj),
        }

    @staticmethod
    def state_spec(vllm_config: VllmConfig) -> MambaSpec:
        s, cache = settings_of(vllm_config), vllm_config.cache_config
        shapes = MambaStateShapeCalculator.mamba2_state_shape(
            tp_world_size=vllm_config.parallel_config.tensor_parallel_size,
            intermediate_size=s.mamba_heads * s.mamba_head_dim,
            n_groups=s.mamba_num_groups,
            num_heads=s.mamba_heads,
            head_dim=s.mamba_head_dim,
            state_size=s.mamba_state_dim,
            conv_kernel=s.linear_conv_kernel_dim,
            mamba_ssm_cache_dtype=cache.mamba_ssm_cache_dtype,
        )
        dtypes = MambaStateDtypeCalculator.mamba2_state_dtype(
            vllm_config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
        )
        return MambaSpec(shapes=shapes, dtypes=dtypes, block_size=-1)
