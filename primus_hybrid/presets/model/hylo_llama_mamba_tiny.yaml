# Mamba2 with one MLA block.
defaults: [base/tiny@_here_, _self_]
hybrid_layer_pattern: "+-M-M-M-"
