# mamba_370M on 10B tokens. Add train_data_path=...; without it, 50 steps on synthetic tokens.
defaults:
  - model: mamba_370M
  - _self_
data:
  tokenizer_model: EleutherAI/gpt-neox-20b
  eod_mask_loss: true
training:
  seq_length: 2048
  global_batch_size: 256
  train_tokens: 10B
  precision: bf16
optimizer:
  lr: 3.0e-4
  lr_warmup_tokens: 104_857_600
  weight_decay: 0.1
checkpoint:
  keep_last: 3
