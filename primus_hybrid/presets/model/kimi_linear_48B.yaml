# Kimi Linear 48B-A3B: KDA, MLA without positions, and MoE.
defaults: [base/moe@_here_, _self_]
hybrid_layer_pattern: "K-KEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKE+E"
hidden_size: 2304
ffn_hidden_size: 9216
vocab_size: 163840
layernorm_epsilon: 1.0e-5
max_position_embeddings: 1048576
linear_num_key_heads: 32
linear_num_value_heads: 32
linear_key_head_dim: 128
linear_value_head_dim: 128
num_attention_heads: 32
q_lora_rank: null
kv_lora_rank: 512
qk_head_dim: 128
qk_pos_emb_head_dim: 64
v_head_dim: 128
rope_type: "none"
num_experts: 256
moe_ffn_hidden_size: 1024
moe_shared_expert_intermediate_size: 1024
moe_router_topk: 8
moe_router_num_groups: 1
moe_router_group_topk: 1
moe_router_topk_scaling_factor: 2.446
