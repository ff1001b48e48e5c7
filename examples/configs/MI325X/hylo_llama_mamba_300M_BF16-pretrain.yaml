# For throughput on 8 x MI325X. The batch is the planner's.
defaults: [../hylo_llama_mamba_300M_BF16-pretrain, hardware: mi325x, _self_]
training: {micro_batch_size: 64, global_batch_size: 512}
annotation: {source: estimated, gpus: 8, peak_gib: 93.9}
