# Pure KDA.
defaults: [base/340M@_here_, _self_]
hybrid_layer_pattern: "K-K-K-K-K-K-K-K-K-K-K-K-"
ffn_hidden_size: 4096
