# SXM. The peak rates are NVIDIA's dense figures; the bandwidths are planning assumptions.
defaults: [base/gpu@_here_, _self_]
memory_gib: 79
memory_gb_per_s: 3350
peak_tflops: 989
peak_fp8_tflops: 1979
# Assumed kernel rates, lowered by the factor that was fitted on MI300X. No run has tested them.
matmul_efficiency: 0.534
attention_efficiency: 0.29
scan_efficiency: 0.36
pointwise_efficiency: 0.607
link_gb_per_s: 350
network_gb_per_s: 40
environment:
  PYTORCH_ALLOC_CONF: {value: "expandable_segments:True", reason: Avoids running out of memory through fragmentation.}
