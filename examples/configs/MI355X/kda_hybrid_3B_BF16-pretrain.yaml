# For throughput on 8 x MI355X. The batch is the planner's.
defaults: [../kda_hybrid_3B_BF16-pretrain, hardware: mi355x, _self_]
training: {micro_batch_size: 8, global_batch_size: 64}
annotation: {source: estimated, gpus: 8, peak_gib: 249.0}
