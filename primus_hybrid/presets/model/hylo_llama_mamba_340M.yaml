# Mamba2, with MLA in one block of four.
defaults: [base/340M@_here_, _self_]
hybrid_layer_pattern: "+-M-M-M-+-M-M-M-+-M-M-M-"
ffn_hidden_size: 3648
