# SXM. The peak rates are NVIDIA's dense figures; the bandwidths are planning assumptions.
defaults: [base/gpu@_here_, _self_]
memory_gib: 79
peak_tflops: 989
peak_fp8_tflops: 1979
link_gb_per_s: 350
network_gb_per_s: 40
environment:
  PYTORCH_ALLOC_CONF: {value: "expandable_segments:True", reason: Avoids running out of memory through fragmentation.}
