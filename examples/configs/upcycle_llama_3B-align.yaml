# The first stage after `primus-cli upcycle meta-llama/Llama-3.2-3B`: each new mixer learns from the attention it replaces.
# Add load=RUN and train_data_path=... The model is then the loaded one; the preset only stands in for it in a plan.
# The number of tokens is HyLo's. All else is our choice, and has not been run at this size.
defaults:
  - model: hylo_llama_mamba_3B
  - _self_
data:
  tokenizer_model: meta-llama/Llama-3.2-3B
  repeat_share: 0.1
training:
  objective: align
  teacher: meta-llama/Llama-3.2-3B
  seq_length: 2048
  global_batch_size: 64
  train_tokens: 1_360M
  precision: bf16
optimizer:
  # Half of the lowest rate that suited a model of 135M parameters. HyLo has an absolute rate of 2e-4.
  relative_lr: true
  lr: 4.0e-3
  lr_warmup_tokens: 13_107_200
  weight_decay: 0
  # The error is relative to the whole stream, so its gradients are small.
  adam_eps: 1.0e-12
checkpoint:
  keep_last: 3
