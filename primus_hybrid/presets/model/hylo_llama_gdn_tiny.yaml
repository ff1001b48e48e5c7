# Gated DeltaNet with one MLA block.
defaults: [gdn_tiny, _self_]
hybrid_layer_pattern: "+-G-G-G-"
