# Ling 3.0: bounded-decay KDA, gated MLA, group-limited MoE and one MTP block.
defaults: [base/tiny@_here_, base/moe@_here_, _self_]
hybrid_layer_pattern: "K-KE+E/+E"
kda_two_stage_gates: false
kda_safe_gate: true
q_lora_rank: null
mla_output_gate: true
rotary_base: 6000000
num_experts: 16
moe_ffn_hidden_size: 32
moe_shared_expert_intermediate_size: 32
moe_router_topk: 4
moe_router_num_groups: 4
moe_router_group_topk: 2
moe_router_topk_scaling_factor: 2.5
# Ten times the usual step, because so small a model trains at ten times the usual rate.
moe_router_bias_update_rate: 0.01
