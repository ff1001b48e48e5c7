# Mamba2, with MLA in one block of four.
defaults: [base/llama@_here_, _self_]
hybrid_layer_pattern: "+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-"
hidden_size: 3072
ffn_hidden_size: 8192
layernorm_epsilon: 1.0e-5
mamba_expand: 1
mamba_head_dim: 128
mamba_state_dim: 128
mamba_num_groups: 8
num_attention_heads: 24
q_lora_rank: 1536
kv_lora_rank: 128
qk_head_dim: 64
qk_pos_emb_head_dim: 64
v_head_dim: 128
