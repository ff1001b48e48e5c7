# For throughput on 8 x MI300X. The global batch is from the sweep by AMD's Primus.
defaults: [../hylo_llama_mamba_3B_FP8-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 6, global_batch_size: 48}
annotation: {source: estimated, gpus: 8, peak_gib: 166.4}
