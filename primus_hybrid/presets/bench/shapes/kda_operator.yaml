# One KDA call, forward and backward, as in hylo_llama_kda_small.
format: 1
shapes:
  - kernel: kda
    dtype: float32
    backward: true
    rows: 4
    length: 512
    heads: 4
    key_heads: 4
    key_dim: 64
    value_dim: 64
    calls: 1
    split: [512, 512, 512, 512]
