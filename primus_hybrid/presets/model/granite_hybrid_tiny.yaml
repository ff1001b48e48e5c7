# Granite 4 H: Mamba2 with one group, attention without positions, softmax routing, and four multipliers.
defaults: [base/tiny@_here_, base/softmax_moe@_here_, _self_]
hybrid_layer_pattern: "MEMEME*E"
embedding_multiplier: 3.0
residual_multiplier: 0.5
attention_multiplier: 0.125
logits_scaling: 1.5
mamba_num_groups: 1
num_attention_heads: 8
num_query_groups: 4
kv_channels: 16
rope_type: "none"
num_experts: 8
moe_ffn_hidden_size: 48
moe_shared_expert_intermediate_size: 64
moe_router_topk: 2
