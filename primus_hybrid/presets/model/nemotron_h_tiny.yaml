# Nemotron-H: Mamba2, attention without positions, and squared ReLU in an MLP and in latent experts.
defaults: [base/tiny@_here_, base/moe@_here_, _self_]
hybrid_layer_pattern: "M-MEM*-E"
squared_relu: true
layernorm_epsilon: 1.0e-5
mamba_num_heads: 12
mamba_head_dim: 16
num_attention_heads: 8
num_query_groups: 4
kv_channels: 16
rope_type: "none"
num_experts: 8
moe_ffn_hidden_size: 160
moe_shared_expert_intermediate_size: 128
moe_latent_size: 64
moe_router_topk: 2
moe_router_topk_scaling_factor: 2.5
# Ten times the usual step, because so small a model trains at ten times the usual rate.
moe_router_bias_update_rate: 0.01
