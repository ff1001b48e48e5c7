# KDA with one MLA block.
defaults: [base/tiny@_here_, _self_]
hybrid_layer_pattern: "+-K-K-K-"
