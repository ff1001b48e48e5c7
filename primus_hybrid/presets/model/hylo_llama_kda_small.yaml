# KDA with one MLA block.
defaults: [base/small@_here_, _self_]
hybrid_layer_pattern: "+-K-K-K-"
linear_num_key_heads: 4
linear_num_value_heads: 4
linear_key_head_dim: 64
linear_value_head_dim: 64
num_attention_heads: 4
q_lora_rank: null
kv_lora_rank: 64
qk_head_dim: 32
qk_pos_emb_head_dim: 32
v_head_dim: 64
