# Llama 3's vocabulary and RoPE, with tied embeddings.
vocab_size: 128256
untie_embeddings_and_output_weights: false
rope_type: "rope"
rotary_base: 500000
layernorm_epsilon: 1.0e-6
