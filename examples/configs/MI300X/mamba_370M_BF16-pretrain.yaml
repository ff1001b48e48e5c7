# For throughput on 8 x MI300X. The global batch is from the sweep by AMD's Primus.
defaults: [../mamba_370M_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 52, global_batch_size: 416}
annotation: {source: estimated, gpus: 8, peak_gib: 139.9}
