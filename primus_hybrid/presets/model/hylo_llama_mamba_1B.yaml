# Mamba2, with MLA in one block of four.
defaults: [base/1B@_here_, _self_]
hybrid_layer_pattern: "+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-"
layernorm_epsilon: 1.0e-5
mamba_expand: 1
mamba_head_dim: 64
mamba_state_dim: 64
mamba_num_groups: 8
