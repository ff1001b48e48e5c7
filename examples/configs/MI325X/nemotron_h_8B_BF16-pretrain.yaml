# For throughput on 8 x MI325X. The batch is the planner's.
defaults: [../nemotron_h_8B_BF16-pretrain, hardware: mi325x, _self_]
training: {micro_batch_size: 2, global_batch_size: 16}
annotation: {source: estimated, gpus: 8, peak_gib: 163.8}
