# gdn_1B on 10B tokens. Add train_data_path=...; without it, 50 steps on synthetic tokens.
defaults:
  - model: gdn_1B
  - _self_
data:
  tokenizer_model: meta-llama/Llama-3.2-1B
  eod_mask_loss: false
training:
  seq_length: 2048
  global_batch_size: 64
  train_tokens: 10B
  precision: bf16
optimizer:
  lr: 2.0e-4
  lr_warmup_tokens: 26_214_400
  weight_decay: 0.01
checkpoint:
  keep_last: 3
