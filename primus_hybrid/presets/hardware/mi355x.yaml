defaults: [base/instinct@_here_, _self_]
memory_gib: 288
memory_gb_per_s: 8000
peak_tflops: 2500
peak_fp8_tflops: 5000
environment:
  RCCL_WARP_SPEED_AUTO: {value: "0", reason: Turns off RCCL's automatic warp-speed tuning on gfx950.}
