# Extends a run of hylo_llama_kda_1B from 8K to 128K tokens of context, on 2B tokens. For one node of 8 GPUs.
# Add load=RUN and train_data_path=... with long documents; without them, 50 steps on synthetic tokens.
defaults: [hylo_llama_kda_1B_BF16-pretrain, _self_]
model:
  rope_type: yarn
  rotary_scaling_factor: 16
training:
  seq_length: 131072
  global_batch_size: 16
  train_tokens: 2B
optimizer:
  lr: 4.0e-5
  lr_warmup_tokens: 104_857_600
parallel:
  context_parallel_size: 8
