# Qwen3.5: three Gated DeltaNet blocks to one of gated attention.
defaults: [base/tiny@_here_, base/qwen@_here_, _self_]
hybrid_layer_pattern: "G-G-G-*-"
linear_num_value_heads: 8
linear_key_head_dim: 16
linear_value_head_dim: 16
num_attention_heads: 8
num_query_groups: 4
kv_channels: 16
