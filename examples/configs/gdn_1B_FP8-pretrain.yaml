# gdn_1B_BF16-pretrain with its layers' products in FP8. That has not run on a GPU.
defaults: [gdn_1B_BF16-pretrain, _self_]
training:
  precision: fp8
