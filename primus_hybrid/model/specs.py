"""Our config in Megatron-Core's terms: its `TransformerConfig`, its pattern and its layer specs."""

import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.spec_utils import ModuleSpec

from primus_hybrid.config import Config, ModelConfig
from primus_hybrid.layers.base import LayerContext
from primus_hybrid.layers.sublayer import StreamNorm, Sublayer
from primus_hybrid.planning.layout import recomputed_layers, staged_pattern, virtual_stages
from primus_hybrid.shapes import AttentionShape, ModelShape


def _moe_settings(model: ModelConfig) -> dict[str, Any]:
    grouped = model.moe_router_num_groups > model.moe_router_group_topk
    return {
        "num_moe_experts": model.num_experts,
        "moe_ffn_hidden_size": model.moe_ffn_hidden_size,
        "moe_shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size,
        "moe_router_topk": model.moe_router_topk,
        "moe_router_num_groups": model.moe_router_num_groups if grouped else None,
        "moe_router_group_topk": model.moe_router_group_topk if grouped else None,
        "moe_router_topk_scaling_factor": model.moe_router_topk_scaling_factor,
        "moe_router_score_function": model.moe_router_score_function,
        "moe_router_pre_softmax": model.moe_router_pre_softmax,
        "moe_router_dtype": "fp32",
        "moe_router_enable_expert_bias": model.moe_router_score_function == "sigmoid",
        "moe_router_bias_update_rate": model.moe_router_bias_update_rate,
        "moe_router_load_balancing_type": "seq_aux_loss" if model.moe_aux_loss_coeff else "none",
        "moe_aux_loss_coeff": model.moe_aux_loss_coeff,
        "moe_token_dispatcher_type": "alltoall",
    }


def transformer_config(config: Config, transformer_engine: bool) -> TransformerConfig:
    model, parallel, training = config.model, config.parallel, config.training
    pattern, chunks = model.pattern, virtual_stages(config)
    dtype = torch.float32 if training.precision == "fp32" else torch.bfloat16
    # Megatron checks its attention sizes against TP even when no layer uses them.
    tp = parallel.tensor_model_parallel_size
    attention = AttentionShape.from_model(model) if "*" in pattern.symbols else AttentionShape(0, tp, tp, 2)
    settings = _moe_settings(model) if "E" in pattern.symbols else {}
    # Our sublayers' own recompute leaves out the frozen ones that come before any that is trained.
    if all(recomputed_layers(config)) and not config.optimizer.freeze:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if training.precision == "fp8" and transformer_engine:
        # Scales from the current tensor leave no state to checkpoint.
        settings |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
    result = TransformerConfig(
        # Megatron wants a layer count that the stages divide, although the pattern is what places the layers.
        num_layers=parallel.pipeline_model_parallel_size * chunks,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_hidden_size,
        num_attention_heads=attention.num_heads,
        num_query_groups=attention.groups,
        kv_channels=attention.head_dim,
        is_hybrid_model=True,
        transformer_impl="transformer_engine" if transformer_engine else "local",
        normalization=model.normalization,
        layernorm_epsilon=model.layernorm_epsilon,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        calculate_per_token_loss=True,
        mtp_num_layers=pattern.mtp_depth or None,
        tensor_model_parallel_size=tp,
        sequence_parallel=parallel.sequence_parallel,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        overlap_p2p_comm=chunks > 1,
        batch_p2p_comm=chunks == 1,
        context_parallel_size=parallel.context_parallel_size,
        linear_cp_layout="contiguous",
        attention_cp_layout="contiguous",
        expert_model_parallel_size=parallel.expert_model_parallel_size,
        expert_tensor_parallel_size=1,
        **settings,
    )
    result.num_layers = len(pattern.trunk)
    return result


def megatron_pattern(config: Config) -> str:
    """The pattern with its stages. Every symbol leads to our `Sublayer`, which knows the true one.

    Megatron knows no registered mixer, and refuses `*` beside `+`, so those take Mamba's place.
    """
    return re.sub(r"[^KGM+E|/-]", "M", str(staged_pattern(config)))


def stack_spec(context: LayerContext, shape: ModelShape) -> ModuleSpec:
    layer = ModuleSpec(Sublayer, params={"context": context, "shape": shape})
    norm = partial(StreamNorm, context)
    projection = context.linear_class(True, (shape.hidden // context.groups.tp.size(), 2 * shape.hidden))
    mtp_layer = ModuleSpec(
        mtp.MultiTokenPredictionLayer,
        submodules=mtp.MultiTokenPredictionLayerSubmodules(enorm=norm, hnorm=norm, eh_proj=projection, layer_norm=norm),
    )
    submodules = HybridStackSubmodules(
        mamba_layer=layer,
        gdn_layer=layer,
        kda_layer=layer,
        attention_layer=layer,
        mla_layer=layer,
        mlp_layer=layer,
        moe_layer=layer,
        mtp_block_spec=ModuleSpec(
            mtp.MultiTokenPredictionBlock, submodules=mtp.MultiTokenPredictionBlockSubmodules(layer_specs=[mtp_layer])
        ),
        final_norm=ModuleSpec(StreamNorm, params={"context": context}),
    )
    return ModuleSpec(HybridStack, submodules=submodules)
