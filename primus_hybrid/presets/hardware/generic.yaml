# Any GPU without a profile: reported memory, and the autotuning limit that is safe everywhere.
# The rates are guesses, for time estimates only.
defaults: [base/gpu@_here_, _self_]
peak_tflops: 150
max_triton_stages: 2
