# OLMo Hybrid: three Gated DeltaNet blocks to one of attention.
defaults: [base/tiny@_here_, base/olmo@_here_, _self_]
hybrid_layer_pattern: "G-G-G-*-"
linear_key_head_dim: 16
