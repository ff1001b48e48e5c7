"""Stacks that between them use every option that the vLLM plugin computes."""

from convert_cases import LIMITS, LLAMA3, YARN, random_weights, tiny_config

from primus_hybrid.convert.hf.export import write_hf

SMALL = {"hidden_size": 32, "ffn_hidden_size": 48, "kv_channels": 16, "num_query_groups": 2}
SMALL |= {"mamba_head_dim": 8, "moe_ffn_hidden_size": 16, "num_experts": 4}
SHARED = {"moe_shared_expert_intermediate_size": 24}
SOFTMAX = {"moe_router_score_function": "softmax", **SHARED}
STACKS = {
    "gated attention": (
        "G-*E+E",
        {"add_qkv_bias": True, "qk_layernorm": True, "attention_output_gate": True, "rotary_percent": 0.25}
        | {"layernorm_zero_centered_gamma": True, "moe_shared_expert_gate": True, "rotary_base": 100.0, **SOFTMAX}
        | {"untie_embeddings_and_output_weights": False, "num_query_groups": 4, "mla_layernorm_epsilon": 0.1},
    ),
    "post-norm": (
        "*-G-*E-+",
        {"post_norm_attention_blocks": True, "qk_layernorm": True, "qk_layernorm_across_heads": True}
        | {"linear_allow_neg_eigval": True, "linear_layernorm_epsilon": 1e-2, "rope_type": "none", "q_lora_rank": None}
        | {"num_query_groups": 1, "layernorm_epsilon": 0.1},
    ),
    "multipliers and YaRN": (
        "M*E+-",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0, "attention_multiplier": 0.4}
        | {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 1.5, **SOFTMAX, **YARN}
        # The longest prompt goes past the context that this factor gives.
        | {"rotary_scaling_factor": 2.0, "rotary_percent": 0.5, "mamba_num_groups": 1, "layernorm_epsilon": 1e-2},
    ),
    "latent experts": (
        "ME+-*",
        {"squared_relu": True, "moe_latent_size": 16, "mamba_num_heads": 6, "mamba_num_groups": 2, **SHARED, **LLAMA3}
        | {"mla_output_gate": True, "qk_layernorm": True, "qk_layernorm_across_heads": True},
    ),
    "limits and groups": (
        "KE+EKE",
        {"num_experts": 16, "moe_router_topk": 6, "moe_router_num_groups": 4, "moe_router_group_topk": 2}
        | {"moe_router_topk_scaling_factor": 2.5, **SHARED, **LIMITS}
        | {"kda_two_stage_gates": False, "kda_safe_gate": True, "kda_lower_bound": -2.0, "kda_gate_bias": True}
        | {"linear_value_head_dim": 8, "linear_layernorm_epsilon": 1e-3, "linear_conv_kernel_dim": 3},
    ),
    "Primus's Mamba2 hybrid": (
        "M+-MG",
        {"mamba_pre_norm": False, "mamba_layernorm_epsilon": 0.05}
        | {"mla_second_latent_norm": True, "mla_layernorm_epsilon": 0.1},
    ),
    "narrow KDA keys": (
        "K-",
        {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 16, "kda_gate_bias": True}
        | {"linear_allow_neg_eigval": True, "linear_layernorm_epsilon": 1e-3},
    ),
    "only windows": ("*-**", {"attention_windows": [5, 0, 40]}),
    "only recurrent": ("KG-M", {"linear_key_head_dim": 16}),
    "every mixer": ("G*-K+M*", {"attention_windows": [7, 0], "linear_key_head_dim": 16}),
    "MLA kernels": (
        "G+-+",
        {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128, **YARN}
        | {"mla_output_gate": True, "num_attention_heads": 2},
    ),
}


def stack(name):
    pattern, settings = STACKS[name]
    return tiny_config("gdn_tiny", pattern, **SMALL | settings)


def export(config, folder):
    write_hf(random_weights(config), None, folder, "fp32", native=True)
    return folder
