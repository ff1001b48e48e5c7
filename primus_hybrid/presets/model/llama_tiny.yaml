# The Transformer baseline.
defaults: [base/tiny@_here_, _self_]
hybrid_layer_pattern: "*-*-*-*-"
num_attention_heads: 8
num_query_groups: 4
kv_channels: 16
