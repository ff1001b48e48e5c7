# The ablation set: twelve blocks of one width. Each model's MLP width brings it to 340M parameters.
defaults: [/model/base/300M@_here_, _self_]
linear_num_key_heads: 8
linear_num_value_heads: 8
linear_key_head_dim: 128
linear_value_head_dim: 128
mamba_expand: 2
mamba_head_dim: 64
mamba_state_dim: 64
mamba_num_groups: 8
kv_lora_rank: 128
