# For throughput on 8 x MI325X. The batch is the planner's.
defaults: [../kda_1B_BF16-pretrain, hardware: mi325x, _self_]
training: {micro_batch_size: 64, global_batch_size: 512}
annotation: {source: estimated, gpus: 8, peak_gib: 198.1}
