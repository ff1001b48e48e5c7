# Pure KDA.
defaults: [base/300M@_here_, _self_]
hybrid_layer_pattern: "K-K-K-K-K-K-K-K-K-K-K-K-"
linear_num_key_heads: 8
linear_num_value_heads: 8
linear_key_head_dim: 32
linear_value_head_dim: 64
