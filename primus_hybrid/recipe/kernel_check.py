"""The comparison with the reference kernels that a GPU run passes before its first step."""

import torch

from primus_hybrid.config import Config
from primus_hybrid.errors import RunError
from primus_hybrid.kernels.check import check_kernels
from primus_hybrid.kernels.samples import HeadSizes
from primus_hybrid.recipe.runtime import Runtime
from primus_hybrid.shapes import AttentionShape, DeltaShape, KDAShape, Mamba2Shape, MLAShape, ModelShape, MoEShape


def operations_used(config: Config) -> dict[str, HeadSizes]:
    """The model's kernels, at the head sizes that one rank gives them."""
    share = config.parallel.tensor_model_parallel_size * config.parallel.context_parallel_size
    used = dict.fromkeys(("rms_norm", "swiglu", "linear_cross_entropy"), HeadSizes())

    def add(names: list[str], heads: int, key_heads: int, key_dim: int, value_dim: int) -> None:
        used.update(dict.fromkeys(names, HeadSizes(heads // share, key_heads // share, key_dim, value_dim)))

    for layer in ModelShape.from_model(config.model).all_layers:
        if isinstance(layer, DeltaShape):
            names = ["gdn", "norm_then_silu_gate"]
            if isinstance(layer, KDAShape):
                names = ["kda", "norm_then_sigmoid_gate", "log_decay_bounded" if layer.lower_bound else "log_decay"]
            add([*names, "causal_conv"], layer.value_heads, layer.key_heads, layer.key_dim, layer.value_dim)
        elif isinstance(layer, Mamba2Shape):
            names = ["state_space", "causal_conv_bias", "gate_then_norm"]
            add(names, layer.num_heads, layer.groups, layer.state, layer.head_dim)
        elif isinstance(layer, MLAShape):
            add(["attention"], layer.num_heads, layer.num_heads, layer.key_dim, layer.value_dim)
        elif isinstance(layer, AttentionShape):
            add(["attention"], layer.num_heads, layer.groups, layer.head_dim, layer.head_dim)
        elif isinstance(layer, MoEShape):
            used |= dict.fromkeys(("grouped_linear", "swiglu_limited"), HeadSizes())
    return used


def require_right_kernels(config: Config, runtime: Runtime) -> None:
    training = config.training
    checks = check_kernels(
        runtime.kernels,
        runtime.device,
        torch.float32 if training.precision == "fp32" else torch.bfloat16,
        operations_used(config),
        packed=(False, True) if config.data.reset_at_documents else (False,),
        micro_batch=(int(training.micro_batch_size), training.seq_length),
    )
    if failed := [f"{check.name} ({check.detail}, error {check.error:.2g})" for check in checks if not check.ok]:
        raise RunError(
            f"On this machine the {runtime.kernels.name} kernels disagree with the reference: {'; '.join(failed)}.\n"
            "`primus-cli doctor` looks for the cause; kernel_backend=chunked trains without them, more slowly."
        )
