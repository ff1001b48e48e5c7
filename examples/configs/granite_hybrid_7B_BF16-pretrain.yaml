# granite_hybrid_7B on 1T tokens. For a node of 8 GPUs.
# Add train_data_path=...; without it, 50 steps on synthetic tokens.
defaults:
  - model: granite_hybrid_7B
  - _self_
data:
  tokenizer_model: ibm-granite/granite-4.0-h-tiny-base
  eod_mask_loss: true
training:
  seq_length: 4096
  global_batch_size: 1024
  train_tokens: 1T
  precision: bf16
optimizer:
  lr: 3.0e-4
  lr_warmup_tokens: 8_388_608_000
  weight_decay: 0.1
checkpoint:
  keep_last: 3
parallel:
  expert_model_parallel_size: 8
