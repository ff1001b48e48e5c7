# Pure Gated DeltaNet.
defaults: [base/300M@_here_, _self_]
hybrid_layer_pattern: "G-G-G-G-G-G-G-G-G-G-G-G-"
linear_num_key_heads: 4
linear_num_value_heads: 8
linear_key_head_dim: 64
linear_value_head_dim: 64
