# The Transformer baseline: Llama 3.2 1B's shapes, with plain RoPE.
defaults: [base/1B@_here_, _self_]
hybrid_layer_pattern: "*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-*-"
layernorm_epsilon: 1.0e-5
num_query_groups: 8
kv_channels: 64
