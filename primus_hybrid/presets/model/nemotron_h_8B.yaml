# Nemotron-H with the default sizes of transformers' NemotronHConfig. A released model may differ.
# The class's own stack has four layers, so this one has 52, with attention in four of them.
hybrid_layer_pattern: "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
hidden_size: 4096
ffn_hidden_size: 21504
squared_relu: true
vocab_size: 131072
untie_embeddings_and_output_weights: true
layernorm_epsilon: 1.0e-5
mamba_num_heads: 128
mamba_head_dim: 64
mamba_state_dim: 128
mamba_num_groups: 8
num_attention_heads: 32
num_query_groups: 8
kv_channels: 128
rope_type: "none"
