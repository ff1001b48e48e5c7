# Widths of the 1B models.
defaults: [/model/base/llama@_here_, _self_]
hidden_size: 2048
ffn_hidden_size: 8192
num_attention_heads: 32
q_lora_rank: 1344
kv_lora_rank: 128
qk_head_dim: 32
qk_pos_emb_head_dim: 32
v_head_dim: 64
