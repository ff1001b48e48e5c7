# For throughput on 32 x MI355X. The batch is the planner's.
defaults: [../qwen3_next_80B_BF16-pretrain, hardware: mi355x, _self_]
training: {micro_batch_size: 4, global_batch_size: 128}
annotation: {source: estimated, gpus: 32, peak_gib: 240.8}
