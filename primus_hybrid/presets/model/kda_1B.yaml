# Pure KDA.
defaults: [base/1B@_here_, _self_]
hybrid_layer_pattern: "K-K-K-K-K-K-K-K-K-K-K-K-K-K-K-K-"
linear_num_key_heads: 16
linear_num_value_heads: 16
linear_key_head_dim: 32
linear_value_head_dim: 64
