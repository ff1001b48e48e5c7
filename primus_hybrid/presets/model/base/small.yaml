# Four blocks for CPU benchmarks.
defaults: [/model/base/llama@_here_, _self_]
hidden_size: 256
ffn_hidden_size: 1024
vocab_size: 8192
untie_embeddings_and_output_weights: true
