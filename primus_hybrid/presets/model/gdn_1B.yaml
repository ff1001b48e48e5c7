# Pure Gated DeltaNet.
defaults: [base/1B@_here_, _self_]
hybrid_layer_pattern: "G-G-G-G-G-G-G-G-G-G-G-G-G-G-G-G-"
linear_num_key_heads: 8
linear_num_value_heads: 16
linear_key_head_dim: 64
linear_value_head_dim: 64
