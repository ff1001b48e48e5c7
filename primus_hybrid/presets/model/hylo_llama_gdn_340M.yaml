# Gated DeltaNet, with MLA in one block of four.
defaults: [base/340M@_here_, _self_]
hybrid_layer_pattern: "+-G-G-G-+-G-G-G-+-G-G-G-"
ffn_hidden_size: 4160
