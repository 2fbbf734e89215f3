// The CUDA runtime, libcudart.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

#define HOST_PAGE_BYTES 4096
#define SCALAR_BYTES 8

// Devices

static cudaError_t check_device(int device) {
  return start_cuda() ?: device < 0 || device >= device_count ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 0;
  TRY(start_cuda());
  *count = device_count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  TRY(start_cuda());
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  TRY(check_device(device));
  TRY(make_context(device));
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  TRY(start_cuda());
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  TRY(check_device(device));
  *properties = (struct cudaDeviceProp){
      .totalGlobalMem = capacity(visible_gpus[device]),
      .pciBusID = visible_gpus[device] + 1,
      .major = device_attribute(cudaDevAttrComputeCapabilityMajor),
      .minor = device_attribute(cudaDevAttrComputeCapabilityMinor),
      .integrated = device_attribute(cudaDevAttrIntegrated),
      .multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount),
      .maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = device_attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .totalConstMem = device_attribute(cudaDevAttrTotalConstantMemory),
      .warpSize = device_attribute(cudaDevAttrWarpSize),
      .memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth),
      .l2CacheSize = device_attribute(cudaDevAttrL2CacheSize),
      .unifiedAddressing = device_attribute(cudaDevAttrUnifiedAddressing),
      .cooperativeLaunch = device_attribute(cudaDevAttrCooperativeLaunch),
  };
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  snprintf(properties->name, sizeof properties->name, "%s", gpu_name());
  memset(&properties->uuid, 0x11, sizeof properties->uuid);  // as gpu_uuid spells it
  properties->uuid.bytes[0] = 0xa0 + visible_gpus[device];
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", visible_gpus[device] + 1);
  return cudaSuccess;
}

GIVES(cudaError_t, cudaDeviceCanAccessPeer(int *out, int device, int peer), 0)

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDA_13;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, name) ?: dlsym(RTLD_DEFAULT, newer);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif

// Errors

cudaError_t cudaPeekAtLastError(void) { return sticky_error ?: last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

// Memory

// What the cudaMallocAsync back end asks its pool. A pool's handle points to its entry.
static struct pool {
  long bytes, peak_bytes;
} pools[MAX_GPUS];

static cudaError_t allocate(void **address, size_t size, size_t unit) {
  NEED_CONTEXT();
  *address = NULL;
  if (!size) return cudaSuccess;
  if (size > (size_t)capacity(visible_gpus[current_device])) return last_error = cudaErrorMemoryAllocation;
  size = (size + unit - 1) / unit * unit;
  if (!charge(visible_gpus[current_device], size)) return last_error = cudaErrorMemoryAllocation;
  struct pool *pool = &pools[current_device];
  pool->bytes += size;
  if (pool->bytes > pool->peak_bytes) pool->peak_bytes = pool->bytes;
  *address = map_block(size, current_device);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(address, size, PAGE_BYTES); }

cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t stream) {
  return allocate(address, size, HOST_PAGE_BYTES);
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  NEED_CONTEXT();
  *address = map_block((size / HOST_PAGE_BYTES + 1) * HOST_PAGE_BYTES, HOST);
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  NEED_CONTEXT();
  struct block block = unmap_block(address);
  if (block.address && block.device != HOST) {
    charge(visible_gpus[block.device], -block.size);
    pools[block.device].bytes -= block.size;
  }
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) { return cudaFree(address); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  NEED_CONTEXT();
  *total_bytes = capacity(visible_gpus[current_device]);
  *free_bytes = capacity(visible_gpus[current_device]) - used_bytes(visible_gpus[current_device]);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
  *pool = (cudaMemPool_t)&pools[device];
  return cudaSuccess;
}

static bool is_peak(enum cudaMemPoolAttr attribute) {
  return attribute == cudaMemPoolAttrReservedMemHigh || attribute == cudaMemPoolAttrUsedMemHigh;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, enum cudaMemPoolAttr attribute, void *value) {
  struct pool *pool = (struct pool *)handle;
  *(uint64_t *)value = is_peak(attribute) ? pool->peak_bytes : pool->bytes;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, enum cudaMemPoolAttr attribute, void *value) {
  struct pool *pool = (struct pool *)handle;
  if (is_peak(attribute)) pool->peak_bytes = pool->bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  TRY(start_cuda());
  struct block block = find_block(address);
  *attributes =
      (struct cudaPointerAttributes){.devicePointer = (void *)address, .hostPointer = (void *)address};
  if (block.address && block.device == HOST) {
    attributes->type = cudaMemoryTypeHost;
  } else if (block.address) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block.device;
  }
  return cudaSuccess;
}

GIVES(cudaError_t, cudaGetSymbolAddress(void **out, const void *symbol), calloc(1, HOST_PAGE_BYTES))

// Copies. Small ones are real, so that lengths and shapes survive a trip to the GPU and back.

static bool kernel_ran;  // since the last copy to the GPU

static bool is_small(size_t size) { return size <= setting("NULLGPU_COPY_MAX", 65536); }

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  NEED_CONTEXT();
  bool to_host = kind == cudaMemcpyDeviceToHost;
  if (to_host && kernel_ran && size <= SCALAR_BYTES)
    memset(to, size == 1 ? setting("NULLGPU_BOOL", 0) : 0, size);  // taken for a kernel's result
  else if (is_small(size))
    memmove(to, from, size);
  else if (to_host)
    memset(to, 0, size);
  if (kind == cudaMemcpyHostToDevice) kernel_ran = false;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemset(void *address, int value, size_t size) {
  NEED_CONTEXT();
  if (is_small(size)) memset(address, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t size, cudaStream_t stream) {
  return cudaMemset(address, value, size);
}

// Kernels

static cudaError_t launch(void) {
  NEED_CONTEXT();
  TRY(pay_for_kernels());
  kernel_ran = true;
  return cudaSuccess;
}

#define LAUNCH_PARAMETERS \
  const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream
cudaError_t cudaLaunchKernel(LAUNCH_PARAMETERS) { return launch(); }
cudaError_t cudaLaunchCooperativeKernel(LAUNCH_PARAMETERS) { return launch(); }
cudaError_t __cudaLaunchKernel(LAUNCH_PARAMETERS) { return launch(); }  // what nvcc makes of <<<...>>>

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return launch();
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return cudaSuccess;
}

// CUB chooses its tuning, and so the size of its scratch memory, by ptxVersion.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  NEED_CONTEXT();
  // The caller's struct may be older, and shorter.
  memset(attributes, 0, offsetof(struct cudaFuncAttributes, preferredShmemCarveout));
  attributes->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  attributes->maxDynamicSharedSizeBytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  attributes->numRegs = REGISTERS_PER_THREAD;
  attributes->ptxVersion = attributes->binaryVersion = capability();
  return cudaSuccess;
}

GIVES(cudaError_t,
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out, const void *kernel, int threads, size_t shared),
      BLOCKS_PER_MULTIPROCESSOR)
GIVES(cudaError_t,
      cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *kernel, int threads,
                                                             size_t shared, unsigned flags),
      BLOCKS_PER_MULTIPROCESSOR)

// Streams and events. All work is done at once.

GIVES(cudaError_t, cudaStreamCreate(cudaStream_t *out), new_handle())
GIVES(cudaError_t, cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags), new_handle())
GIVES(cudaError_t, cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority),
      new_handle())
GIVES(cudaError_t, cudaEventCreate(cudaEvent_t *out), new_handle())
GIVES(cudaError_t, cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags), new_handle())
GIVES(cudaError_t, cudaEventElapsedTime(float *out, cudaEvent_t start, cudaEvent_t end), 1)

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  function(data);
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data,
                                  unsigned flags) {
  callback(stream, cudaSuccess, data);
  return cudaSuccess;
}

// Graphs. The allocator only needs to know which stream is being captured.

static cudaStream_t captured;
static unsigned long long capture_id;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  captured = stream;
  capture_id++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  captured = NULL;
  *graph = new_handle();
  return cudaSuccess;
}

GIVES(cudaError_t, cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *out),
      stream &&stream == captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *node_count) {
  if (id) *id = capture_id;
  if (graph) *graph = (cudaGraph_t)&captured;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;  // torch warns of an empty graph
  return cudaSuccess;
}

GIVES(cudaError_t,
      cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags),
      new_handle())
