# The settings that AMD's Primus uses on Instinct GPUs. The bandwidths are planning assumptions.
defaults: [/hardware/base/gpu@_here_, _self_]
link_gb_per_s: 300
network_gb_per_s: 40
# FLA's backward kernels are reported to hang while autotuning at three or more stages.
max_triton_stages: 2
# Primus reports segmentation faults on MI300X from overlapped reduction beside the distributed optimizer.
safe_to_overlap: false
environment:
  HSA_ENABLE_SDMA: {value: "1", reason: Copies use the DMA engines.}
  HSA_NO_SCRATCH_RECLAIM: {value: "1", reason: "Scratch memory stays allocated, for stability."}
  GPU_MAX_HW_QUEUES: {value: "2", reason: Steadier speed.}
  TORCH_NCCL_HIGH_PRIORITY: {value: "1", reason: Communication runs on high-priority streams.}
  TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK: {value: "0", reason: No buffer registration.}
  TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: {value: "7200", reason: A long save is not taken for a hang.}
  NCCL_CHECKS_DISABLE: {value: "1", reason: Skips argument checks on each collective.}
  NCCL_IB_GID_INDEX: {value: "3", reason: The RoCE address index.}
  NCCL_CROSS_NIC: {value: "0", reason: Keeps rings on one rail.}
  NCCL_PXN_DISABLE: {value: "1", reason: PXN costs GPU memory.}
  NCCL_P2P_NET_CHUNKSIZE: {value: "524288", reason: Chunk size of transfers between pipeline stages.}
  RCCL_MSCCL_ENABLE: {value: "0", reason: Off for stability.}
  RCCL_MSCCLPP_ENABLE: {value: "0", reason: Off for stability.}
  RCCL_MSCCLPP_FORCE_ENABLE: {value: "0", reason: Off for stability.}
  NVTE_USE_CAST_TRANSPOSE_TRITON: {value: "1", reason: Transformer Engine's FP8 cast uses its Triton kernel.}
  NVTE_USE_OPTIMIZED_HIPIFIED_CAST_TRANSPOSE: {value: "0", reason: The other FP8 cast kernel stays off.}
  NVTE_ROCM_ENABLE_MXFP8: {value: "1", reason: Allows MXFP8.}
  NVTE_CK_USES_BWD_V3: {value: "1", reason: The newer Composable Kernel attention backward.}
  PYTORCH_ALLOC_CONF: {value: "expandable_segments:True", reason: Avoids running out of memory through fragmentation.}
