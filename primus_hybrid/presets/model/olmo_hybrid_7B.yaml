# OLMo Hybrid 7B, whose attention has no positions.
defaults: [base/olmo@_here_, _self_]
hybrid_layer_pattern: "G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-G-G-G-*-"
hidden_size: 3840
ffn_hidden_size: 11008
vocab_size: 100352
untie_embeddings_and_output_weights: true
max_position_embeddings: 65536
linear_num_key_heads: 30
linear_num_value_heads: 30
linear_key_head_dim: 96
linear_value_head_dim: 192
num_attention_heads: 30
rope_type: "none"
