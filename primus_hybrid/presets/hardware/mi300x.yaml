defaults: [base/instinct@_here_, _self_]
memory_gib: 192
memory_gb_per_s: 5300
peak_tflops: 1307
peak_fp8_tflops: 2614
