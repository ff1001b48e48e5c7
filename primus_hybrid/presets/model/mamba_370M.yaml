# Pure Mamba2 without MLPs, over GPT-NeoX's vocabulary.
defaults: [base/llama@_here_, _self_]
hybrid_layer_pattern: "MMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMMM"
hidden_size: 1024
vocab_size: 50304
layernorm_epsilon: 1.0e-5
mamba_expand: 2
mamba_head_dim: 64
mamba_state_dim: 16
mamba_num_groups: 8
