# Granite 4.0 H Tiny: Mamba2, attention without positions in one block of ten, small experts, and four multipliers.
defaults: [base/softmax_moe@_here_, _self_]
hybrid_layer_pattern: "MEMEMEMEME*EMEMEMEMEMEMEMEMEME*EMEMEMEMEMEMEMEMEME*EMEMEMEMEMEMEMEMEME*EMEMEMEME"
hidden_size: 1536
vocab_size: 100352
layernorm_epsilon: 1.0e-5
max_position_embeddings: 131072
embedding_multiplier: 12.0
residual_multiplier: 0.22
attention_multiplier: 0.0078125
logits_scaling: 6.0
mamba_expand: 2
mamba_head_dim: 64
mamba_state_dim: 128
mamba_num_groups: 1
num_attention_heads: 12
num_query_groups: 4
rope_type: "none"
num_experts: 64
moe_ffn_hidden_size: 512
moe_shared_expert_intermediate_size: 1024
moe_router_topk: 6
