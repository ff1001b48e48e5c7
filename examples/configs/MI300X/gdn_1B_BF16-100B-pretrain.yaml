# For throughput on 8 x MI300X. The batch is the planner's.
defaults: [../gdn_1B_BF16-100B-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 32, global_batch_size: 256}
annotation: {source: estimated, gpus: 8, peak_gib: 98.3}
