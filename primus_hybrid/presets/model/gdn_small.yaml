# Pure Gated DeltaNet.
defaults: [base/small@_here_, _self_]
hybrid_layer_pattern: "G-G-G-G-"
linear_num_key_heads: 2
linear_num_value_heads: 4
linear_key_head_dim: 64
linear_value_head_dim: 64
