# ling_3_flash on 1T tokens. For 8 nodes of 8 GPUs.
# Add train_data_path=...; without it, 50 steps on synthetic tokens.
defaults:
  - model: ling_3_flash
  - _self_
data:
  tokenizer_model: inclusionAI/Ling-3.0-flash
  eod_mask_loss: true
training:
  seq_length: 4096
  global_batch_size: 2048
  train_tokens: 1T
  precision: bf16
optimizer:
  lr: 3.0e-4
  lr_warmup_tokens: 16_777_216_000
  weight_decay: 0.1
checkpoint:
  keep_last: 3
parallel:
  pipeline_model_parallel_size: 2
  expert_model_parallel_size: 8
