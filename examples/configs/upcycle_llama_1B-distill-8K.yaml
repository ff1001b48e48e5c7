# The second stage: the whole model learns the teacher's predictions, at 8K tokens of context.
# Add load=RUN with the run of upcycle_llama_1B-align, and train_data_path=...
# The rate, the context and the 10B tokens of both stages are HyLo's. Its teacher has 8B parameters; ours is the model
# that was upcycled. All else is our choice too, and has not been run at this size.
defaults:
  - model: hylo_llama_gdn_1B
  - _self_
data:
  tokenizer_model: meta-llama/Llama-3.2-1B
  repeat_share: 0.02
training:
  objective: distill
  teacher: meta-llama/Llama-3.2-1B
  seq_length: 8192
  global_batch_size: 64
  train_tokens: 8_640M
  seed: 2
  precision: bf16
optimizer:
  lr: 6.0e-5
  lr_warmup_tokens: 104_857_600
  weight_decay: 0
checkpoint:
  keep_last: 3
