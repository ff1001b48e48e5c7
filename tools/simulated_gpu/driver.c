/* The calls of the CUDA runtime, driver, cuBLAS and NCCL whose answers matter. driver.py adds one that only reports
   success for each of the rest, and defines NAME, GPUS and BYTES.

   Device memory is a range of addresses with nothing behind it, so the host faults on it as it would on a real GPU's.
   Whatever is copied from there arrives as zeros. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

#define ANSWERS(function, type, value) int function(type *out) { *out = value; return cudaSuccess; }
#define MAKES_HANDLE(function) ANSWERS(function, size_t, __sync_add_and_fetch(&last_handle, 16))
static size_t last_handle = 1 << 20;

/* Memory. Each block has a slot of addresses to itself, and no more than BYTES are given out. */
#define PAGE_BITS 21
#define DEVICE_BIT (1UL << 62)
#define SLOT_BITS 43
static size_t in_use, last_slot, pages_of[1 << (62 - SLOT_BITS)];

static size_t pages(size_t bytes) { return (bytes + (1 << PAGE_BITS) - 1) >> PAGE_BITS; }
static size_t slot_of(size_t address) { return (address & ~DEVICE_BIT) >> SLOT_BITS; }
static int on_device(const void *address) { return ((size_t)address & DEVICE_BIT) != 0; }

static int take(size_t count) {
  if (__sync_add_and_fetch(&in_use, count) <= pages(BYTES)) return 1;
  __sync_sub_and_fetch(&in_use, count);
  return 0;
}
int cuMemAddressReserve(size_t *address) {
  *address = DEVICE_BIT | (__sync_add_and_fetch(&last_slot, 1) << SLOT_BITS);
  return cudaSuccess;
}
int cudaMalloc(size_t *address, size_t bytes) {
  if (!take(pages(bytes))) return cudaErrorMemoryAllocation;
  cuMemAddressReserve(address);
  pages_of[slot_of(*address)] = pages(bytes);
  return cudaSuccess;
}
int cudaFree(size_t address) {
  __sync_sub_and_fetch(&in_use, pages_of[slot_of(address)]);
  return cudaSuccess;
}
/* Expandable segments map such handles into a reserved range. A handle is its own size. */
int cuMemCreate(size_t *handle, size_t bytes) {
  *handle = pages(bytes);
  return take(*handle) ? cudaSuccess : cudaErrorMemoryAllocation;
}
int cuMemRelease(size_t handle) {
  __sync_sub_and_fetch(&in_use, handle);
  return cudaSuccess;
}
ANSWERS(cuMemGetAllocationGranularity, size_t, 1 << PAGE_BITS)
int cudaMemGetInfo(size_t *free, size_t *total) {
  *total = pages(BYTES) << PAGE_BITS;
  *free = *total - (in_use << PAGE_BITS);
  return cudaSuccess;
}
int cudaHostAlloc(void **address, size_t bytes) { return posix_memalign(address, 4096, bytes); }
int cudaFreeHost(void *address) {
  free(address);
  return cudaSuccess;
}
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
  if (!on_device(to)) memset(to, 0, bytes);
  return cudaSuccess;
}
ANSWERS(cudaPointerGetAttributes, struct cudaPointerAttributes, (struct cudaPointerAttributes){0})

/* Every call in which the host waits for the device. */
void (*simulated_on_wait)(void);
static int host_waits(void) {
  if (simulated_on_wait) simulated_on_wait();
  return cudaSuccess;
}
int cudaDeviceSynchronize(void) { return host_waits(); }
int cudaStreamSynchronize(void) { return host_waits(); }
int cudaEventSynchronize(void) { return host_waits(); }
int cudaMemcpy(void *to, const void *from, size_t bytes) { return cudaMemcpyAsync(to, from, bytes) + host_waits(); }

/* The device is an H100 SXM. */
static const struct cudaDeviceProp h100 = {
  .name = NAME, .totalGlobalMem = BYTES, .major = 9, .minor = 0, .multiProcessorCount = 132, .warpSize = 32,
  .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
  .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}, .l2CacheSize = 50 << 20,
  .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
  .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10,
};
ANSWERS(cudaGetDeviceProperties, struct cudaDeviceProp, h100)

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return h100.major;
    case cudaDevAttrMultiProcessorCount: return h100.multiProcessorCount;
    case cudaDevAttrWarpSize: return h100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return h100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return h100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return h100.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return h100.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return h100.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return h100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return h100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return h100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return h100.sharedMemPerMultiprocessor;
    default: return 0;
  }
}
int cudaDeviceGetAttribute(int *out, int which) {
  *out = attribute(which);
  return cudaSuccess;
}
int cuDeviceGetAttribute(int *out, int which) { return cudaDeviceGetAttribute(out, which); }

static __thread int current_device;
ANSWERS(cudaGetDeviceCount, int, GPUS)
ANSWERS(cudaGetDevice, int, current_device)
int cudaSetDevice(int device) {
  if (device < 0 || device >= GPUS) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}
ANSWERS(cudaDriverGetVersion, int, 13000)
ANSWERS(cudaRuntimeGetVersion, int, 13000)
ANSWERS(cuDriverGetVersion, int, 13000)
ANSWERS(cuCtxGetCurrent, size_t, 1)
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *active = 1;
  return cudaSuccess;
}
/* Libraries that carry a runtime of their own, such as NVRTC, are told that there is no device. */
int cuInit(void) { return cudaErrorNoDevice; }

/* torch looks the driver's functions up by name. */
static int succeed(void) { return cudaSuccess; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

/* Streams, events and kernels. */
int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
ANSWERS(cudaEventElapsedTime, float, 50)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
ANSWERS(cudaFuncGetAttributes, struct cudaFuncAttributes,
        ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90}))

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}
int ncclCommGetAsyncError(void *communicator, int *error) {
  *error = 0;
  return 0;
}
