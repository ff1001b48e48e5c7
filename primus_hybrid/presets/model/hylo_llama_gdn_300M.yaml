# Gated DeltaNet, with MLA in one block of four.
defaults: [gdn_300M, _self_]
hybrid_layer_pattern: "+-G-G-G-+-G-G-G-+-G-G-G-"
