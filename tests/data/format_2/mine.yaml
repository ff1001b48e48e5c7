defaults: [{model: ling_tiny}, _self_]
model:
  hybrid_layer_pattern: KG-M+E
  hidden_size: 8
  ffn_hidden_size: 8
  linear_num_key_heads: 2
  linear_num_value_heads: 2
  linear_key_head_dim: 4
  linear_value_head_dim: 4
  mamba_head_dim: 8
  mamba_state_dim: 2
  mamba_num_groups: 1
  num_attention_heads: 2
  q_lora_rank: 4
  kv_lora_rank: 4
  qk_head_dim: 2
  qk_pos_emb_head_dim: 2
  v_head_dim: 4
  num_experts: 3
  moe_router_topk: 2
  moe_router_num_groups: 1
  moe_router_group_topk: 1
  moe_ffn_hidden_size: 4
  moe_shared_expert_intermediate_size: 4
  untie_embeddings_and_output_weights: false
data: {train_data_path: [0.7, sums, 0.3, words.jsonl], valid_data_path: held_out.jsonl}
training: {seq_length: 16, global_batch_size: 4, train_tokens: 512, precision: fp32, eval_interval: 2, eval_iters: 2}
optimizer: {lr: 0.01, lr_warmup_tokens: 128, adam_eps: 1.0e-6}
logging: {tensorboard: false}
