# Radeon 8060S (gfx1151). Its memory is shared with the CPU, and what it reports need not be what can be allocated,
# so state memory_budget_gib. The figures here assume a 128 GB machine and the nominal rate of 40 compute units.
# expandable_segments stays unset because some builds reject it.
defaults: [base/gpu@_here_, _self_]
memory_gib: 96
memory_gb_per_s: 256
peak_tflops: 59
max_triton_stages: 2
environment:
  TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL: {value: "1", reason: Fast attention on gfx1151 needs it.}
