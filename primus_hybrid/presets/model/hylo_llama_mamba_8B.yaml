# Mamba2, with MLA in one block of four.
defaults: [hylo_llama_mamba_3B, _self_]
hybrid_layer_pattern: "+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-+-M-M-M-"
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
q_lora_rank: 2048
kv_lora_rank: 160
