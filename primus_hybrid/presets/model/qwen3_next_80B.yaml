# Qwen3-Next 80B-A3B, without its MTP block.
defaults: [base/qwen@_here_, base/softmax_moe@_here_, _self_]
hybrid_layer_pattern: "GEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*EGEGEGE*E"
hidden_size: 2048
vocab_size: 151936
untie_embeddings_and_output_weights: true
max_position_embeddings: 262144
linear_num_key_heads: 16
linear_num_value_heads: 32
linear_key_head_dim: 128
linear_value_head_dim: 128
num_attention_heads: 16
num_query_groups: 2
kv_channels: 256
rotary_base: 10000000
num_experts: 512
moe_ffn_hidden_size: 512
moe_shared_expert_intermediate_size: 512
moe_shared_expert_gate: true
moe_router_topk: 10
