# Pure recurrent models on the same number of tokens, as ten short rows and as one document ten times as long.
common:
  experiment: quickstart
  precision: fp32
  steps: 6
  warmup_steps: 2
  layout:
    - {seq_length: 512, micro_batch_size: 10}
    - {seq_length: 5120, micro_batch_size: 1}
cases:
  - model: [gdn_small, mamba_small]
  - model: hylo_llama_kda_small
    hybrid_layer_pattern: K-K-K-K-
