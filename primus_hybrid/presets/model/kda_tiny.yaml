# Pure KDA with keys narrower than values.
defaults: [base/tiny@_here_, _self_]
hybrid_layer_pattern: "K-K-K-K-"
linear_key_head_dim: 16
