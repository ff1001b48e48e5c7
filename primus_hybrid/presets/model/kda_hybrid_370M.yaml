# KDA, with MLA at the end of each four blocks.
defaults: [base/kda_hybrid@_here_, _self_]
hybrid_layer_pattern: "K-K-K-+-K-K-K-+-"
hidden_size: 1024
ffn_hidden_size: 2560
num_attention_heads: 8
linear_num_key_heads: 8
linear_num_value_heads: 8
