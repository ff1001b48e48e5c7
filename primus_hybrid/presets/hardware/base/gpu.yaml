kernels: fla
# Time comes from counts. The default efficiencies are those fitted to Primus's runs on MI300X.
assumed_mfu: null
environment:
  CUDA_DEVICE_MAX_CONNECTIONS:
    value: "1"
    reason: Kernels start in the order they were launched, which Megatron's overlapped communication relies on.
