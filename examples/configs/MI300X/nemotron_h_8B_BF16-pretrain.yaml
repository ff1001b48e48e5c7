# For throughput on 8 x MI300X. The batch is the planner's.
defaults: [../nemotron_h_8B_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 1, global_batch_size: 8}
annotation: {source: estimated, gpus: 8, peak_gib: 116.0}
