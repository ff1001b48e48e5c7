# Pure Mamba2 without MLPs.
defaults: [base/tiny@_here_, _self_]
hybrid_layer_pattern: "MMMMMMMM"
