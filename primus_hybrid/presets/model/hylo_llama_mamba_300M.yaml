# Mamba2, with MLA in one block of four.
defaults: [base/300M@_here_, _self_]
hybrid_layer_pattern: "+-M-M-M-+-M-M-M-+-M-M-M-"
mamba_expand: 2
mamba_head_dim: 64
mamba_state_dim: 64
mamba_num_groups: 8
