# KDA with grouped value heads, and MLA in one block of four.
defaults: [base/1B@_here_, _self_]
hybrid_layer_pattern: "+-K-K-K-+-K-K-K-+-K-K-K-+-K-K-K-"
layernorm_epsilon: 1.0e-5
linear_num_key_heads: 16
linear_num_value_heads: 32
linear_key_head_dim: 128
linear_value_head_dim: 128
