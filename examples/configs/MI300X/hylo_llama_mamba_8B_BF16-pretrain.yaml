# For throughput on 8 x MI300X. The global batch is from the sweep by AMD's Primus.
defaults: [../hylo_llama_mamba_8B_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 2, global_batch_size: 16}
annotation: {source: estimated, gpus: 8, peak_gib: 143.9}
