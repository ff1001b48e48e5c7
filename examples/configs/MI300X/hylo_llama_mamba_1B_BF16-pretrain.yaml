# For throughput on 8 x MI300X. The global batch is from the sweep by AMD's Primus.
defaults: [../hylo_llama_mamba_1B_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 13, global_batch_size: 104}
annotation: {source: estimated, gpus: 8, peak_gib: 166.3}
