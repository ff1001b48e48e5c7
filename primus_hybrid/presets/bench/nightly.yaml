# The three AMD Instinct GPUs. A machine runs the cases for its own GPU and skips the rest.
common:
  hardware: [mi300x, mi325x, mi355x]
  precision: bf16
  micro_batch_size: max
  steps: 15
  warmup_steps: 5
cases:
  # One GPU beside FLA's models, each side at its best batch.
  - experiment: [kda_1B_BF16-pretrain.yaml, gdn_1B_BF16-pretrain.yaml]
    peer: true
  # One node, data parallel.
  - experiment:
      - kda_1B_BF16-pretrain.yaml
      - gdn_1B_BF16-pretrain.yaml
      - mamba_370M_BF16-pretrain.yaml
      - hylo_llama_kda_1B_BF16-pretrain.yaml
      - hylo_llama_mamba_3B_BF16-pretrain.yaml
      - llama_1B_BF16-pretrain.yaml
    devices: 8
  - experiment: hylo_llama_kda_1B_BF16-pretrain.yaml
    precision: fp8
    devices: 8
  # Packed documents.
  - experiment: hylo_llama_kda_1B_BF16-pretrain.yaml
    reset_at_documents: true
    devices: 8
  # Long context.
  - experiment: hylo_llama_kda_1B_BF16-pretrain.yaml
    seq_length: 32768
    micro_batch_size: 1
    devices: 8
    layout: [{}, {context_parallel_size: 2}]
  # Two nodes.
  - experiment: hylo_llama_mamba_8B_BF16-pretrain.yaml
    micro_batch_size: 1
    accumulation: 8
    devices: 8
    nodes: 2
    layout: [{}, {tensor_model_parallel_size: 2}, {pipeline_model_parallel_size: 2}]
  - experiment: kimi_linear_48B_BF16-pretrain.yaml
    micro_batch_size: 1
    accumulation: 4
    devices: 8
    nodes: 2
    layout: {expert_model_parallel_size: 8}
