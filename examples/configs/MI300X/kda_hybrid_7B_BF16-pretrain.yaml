# For throughput on 8 x MI300X. The batch is the planner's.
defaults: [../kda_hybrid_7B_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 2, global_batch_size: 16}
annotation: {source: estimated, gpus: 8, peak_gib: 157.4}
