# About 1M parameters over bytes. Every head count divides by TP=2 x CP=2.
defaults: [/model/base/llama@_here_, _self_]
hidden_size: 128
ffn_hidden_size: 512
vocab_size: 257
linear_num_key_heads: 4
linear_num_value_heads: 4
linear_key_head_dim: 32
linear_value_head_dim: 32
mamba_expand: 2
mamba_head_dim: 32
mamba_state_dim: 16
mamba_num_groups: 4
num_attention_heads: 4
q_lora_rank: 96
kv_lora_rank: 32
qk_head_dim: 16
qk_pos_emb_head_dim: 16
v_head_dim: 32
