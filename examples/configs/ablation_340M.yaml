# One schedule for the seven models of 340M parameters. Add train_data_path=..., and compare them with
# -m model=kda_340M,gdn_340M,mamba_340M,hylo_llama_kda_340M,hylo_llama_gdn_340M,hylo_llama_mamba_340M,llama_340M
defaults:
  - model: hylo_llama_kda_340M
  - _self_
data:
  tokenizer_model: meta-llama/Llama-3.2-1B
training:
  seq_length: 2048
  global_batch_size: 256
  train_tokens: 10B
  precision: bf16
optimizer:
  lr: 3.0e-4
  lr_warmup_tokens: 524_288_000
  lr_decay_style: WSD
  weight_decay: 0.1
checkpoint:
  keep_last: 3
  save_retain_interval: 5000
