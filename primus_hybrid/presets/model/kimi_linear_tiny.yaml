# Kimi Linear: KDA, MLA without positions, and MoE.
defaults: [base/tiny@_here_, base/moe@_here_, _self_]
hybrid_layer_pattern: "K-KEKE+E"
q_lora_rank: null
rope_type: "none"
num_experts: 8
moe_ffn_hidden_size: 64
moe_shared_expert_intermediate_size: 64
moe_router_topk: 2
moe_router_num_groups: 1
moe_router_group_topk: 1
moe_router_topk_scaling_factor: 2.446
# Ten times the usual step, because so small a model trains at ten times the usual rate.
moe_router_bias_update_rate: 0.01
