# For throughput on 8 x MI355X. The batch is the planner's.
defaults: [../kda_1B_FP8-pretrain, hardware: mi355x, _self_]
training: {micro_batch_size: 64, global_batch_size: 512}
annotation: {source: estimated, gpus: 8, peak_gib: 182.7}
