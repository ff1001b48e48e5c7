# For throughput on 32 x MI300X. The batch is the planner's.
defaults: [../hybrid_moe_39B_BF16-pretrain, hardware: mi300x, _self_]
training: {micro_batch_size: 2, global_batch_size: 64}
annotation: {source: estimated, gpus: 32, peak_gib: 165.9}
