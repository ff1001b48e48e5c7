# Three small models beside their peers. Runs on any machine: a few minutes on two CPU cores.
common:
  experiment: quickstart
  precision: fp32
  seq_length: 512
  micro_batch_size: 4
  steps: 8
  warmup_steps: 2
  peer: true
cases:
  - model: [hylo_llama_kda_small, gdn_small, mamba_small]
