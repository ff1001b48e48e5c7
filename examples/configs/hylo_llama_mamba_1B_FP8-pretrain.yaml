# hylo_llama_mamba_1B_BF16-pretrain with its layers' products in FP8. That has not run on a GPU.
defaults: [hylo_llama_mamba_1B_BF16-pretrain, _self_]
training:
  precision: fp8
