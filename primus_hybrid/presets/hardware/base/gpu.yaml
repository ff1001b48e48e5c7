kernels: fla
environment:
  CUDA_DEVICE_MAX_CONNECTIONS:
    value: "1"
    reason: Kernels start in the order they were launched, which Megatron's overlapped communication relies on.
