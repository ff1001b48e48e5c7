# A 1M-parameter hybrid on the help text that ships with Python. Takes any other model with model=NAME.
defaults:
  - model: hylo_llama_kda_tiny
  - _self_
data:
  train_data_path: builtin:pydoc
  tokenizer_model: bytes
training:
  seq_length: 256
  global_batch_size: 8
  micro_batch_size: 4
  train_iters: 200
  precision: fp32
  eval_interval: 100
optimizer:
  lr: 3.0e-3
  lr_warmup_iters: 20
checkpoint:
  save_interval: 100
