# The second stage at HyLo's other context, 64K tokens. For one node of 8 GPUs, and for long documents.
# Add load=RUN with the run of upcycle_llama_1B-align, and train_data_path=... To extend the run at 8K instead, load
# that and give fewer train_tokens. Llama 3.2's own RoPE reaches this far.
defaults: [upcycle_llama_1B-distill-8K, _self_]
training:
  seq_length: 65536
  global_batch_size: 8
  seed: 3
parallel:
  context_parallel_size: 8
