# Any GPU without a profile: reported memory, no assumed rate, and the autotuning limit that is safe everywhere.
defaults: [base/gpu@_here_, _self_]
max_triton_stages: 2
