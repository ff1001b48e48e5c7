# kda_hybrid_3B on 10B tokens. Add train_data_path=...; without it, 50 steps on synthetic tokens.
defaults:
  - model: kda_hybrid_3B
  - _self_
data:
  tokenizer_model: meta-llama/Llama-3.2-1B
  eod_mask_loss: true
training:
  seq_length: 8192
  global_batch_size: auto
  train_tokens: 10B
  precision: bf16
optimizer:
  optimizer: muon
  muon_normalize_rows: true
  lr: auto
  lr_warmup_tokens: 52_428_800
  weight_decay: auto
checkpoint:
  keep_last: 3
