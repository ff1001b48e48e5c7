# The Transformer baseline.
defaults: [base/340M@_here_, _self_]
hybrid_layer_pattern: "*-*-*-*-*-*-*-*-*-*-*-*-"
ffn_hidden_size: 4288
