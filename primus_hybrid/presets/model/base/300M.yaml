# Widths of the 300M models.
defaults: [/model/base/llama@_here_, _self_]
hidden_size: 1024
ffn_hidden_size: 4096
num_attention_heads: 16
q_lora_rank: 672
kv_lora_rank: 64
qk_head_dim: 32
qk_pos_emb_head_dim: 32
v_head_dim: 64
