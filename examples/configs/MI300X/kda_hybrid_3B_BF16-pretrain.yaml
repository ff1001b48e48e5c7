# For throughput on 8 x MI300X. The batch is the planner's.
defaults: [../kda_hybrid_3B_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 4, global_batch_size: 32}
annotation: {source: estimated, gpus: 8, peak_gib: 135.2}
