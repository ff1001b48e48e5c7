# Pure Gated DeltaNet with grouped value heads.
defaults: [base/tiny@_here_, _self_]
hybrid_layer_pattern: "G-G-G-G-"
linear_num_key_heads: 4
linear_num_value_heads: 8
linear_key_head_dim: 16
linear_value_head_dim: 16
