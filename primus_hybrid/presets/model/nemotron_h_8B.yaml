# Nemotron-H 8B: Mamba2, attention without positions, and squared ReLU.
hybrid_layer_pattern: "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
hidden_size: 4096
ffn_hidden_size: 21504
squared_relu: true
vocab_size: 131072
untie_embeddings_and_output_weights: true
layernorm_epsilon: 1.0e-5
max_position_embeddings: 8192
mamba_num_heads: 128
mamba_head_dim: 64
mamba_state_dim: 128
mamba_num_groups: 8
num_attention_heads: 32
num_query_groups: 8
kv_channels: 128
rope_type: "none"
