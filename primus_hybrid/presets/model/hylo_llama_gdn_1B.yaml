# Gated DeltaNet, with MLA in one block of four.
defaults: [gdn_1B, _self_]
hybrid_layer_pattern: "+-G-G-G-+-G-G-G-+-G-G-G-+-G-G-G-"
layernorm_epsilon: 1.0e-5
