# Mamba2 with MLPs.
defaults: [base/small@_here_, _self_]
hybrid_layer_pattern: "M-M-M-M-"
mamba_expand: 2
mamba_head_dim: 64
mamba_state_dim: 64
mamba_num_groups: 2
