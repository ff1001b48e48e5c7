# gdn_1B on 100B tokens. Add train_data_path=...; without it, 50 steps on synthetic tokens.
defaults:
  - model: gdn_1B
  - _self_
data:
  tokenizer_model: meta-llama/Llama-3.2-1B
  eod_mask_loss: false
training:
  seq_length: 2048
  global_batch_size: 512
  train_tokens: 100B
  precision: bf16
optimizer:
  lr: 3.0e-4
  lr_warmup_tokens: 2_097_152_000
  weight_decay: 0.01
checkpoint:
  keep_last: 3
