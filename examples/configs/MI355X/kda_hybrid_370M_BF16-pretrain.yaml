# For throughput on 8 x MI355X. The batch is the planner's.
defaults: [../kda_hybrid_370M_BF16-pretrain, hardware: mi355x, _self_]
training: {micro_batch_size: 16, global_batch_size: 128}
annotation: {source: estimated, gpus: 8, peak_gib: 61.2}
