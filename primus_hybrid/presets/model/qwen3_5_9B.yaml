# The language model of Qwen3.5 9B, without its MTP block.
defaults: [base/qwen@_here_, _self_]
hybrid_layer_pattern: "G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-"
hidden_size: 4096
ffn_hidden_size: 12288
vocab_size: 248320
untie_embeddings_and_output_weights: true
max_position_embeddings: 262144
linear_num_key_heads: 16
linear_num_value_heads: 32
linear_key_head_dim: 128
linear_value_head_dim: 128
num_attention_heads: 16
num_query_groups: 4
kv_channels: 256
rotary_base: 10000000
