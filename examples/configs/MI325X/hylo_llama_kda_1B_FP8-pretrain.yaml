# For throughput on 8 x MI325X. The batch is the planner's.
defaults: [../hylo_llama_kda_1B_FP8-pretrain, hardware: mi325x, _self_]
training: {micro_batch_size: 8, global_batch_size: 64}
annotation: {source: estimated, gpus: 8, peak_gib: 182.4}
