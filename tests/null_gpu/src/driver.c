// The CUDA driver, libcuda. Its errors have the runtime's numbers. cuda.h adds "_v2" to some names.
#include <cuda.h>
#include <stdlib.h>

#include "state.h"

// Devices and contexts. A context's handle points to its entry in has_context.

CUresult cuInit(unsigned flags) { return (CUresult)start_cuda(); }
CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int *count) { return (CUresult)cudaGetDeviceCount(count); }

CUresult cuDeviceGet(CUdevice *device, int number) {
  *device = number;
  return cuInit(0);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = device_attribute((enum cudaDeviceAttr)attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context[device];
  return forked_after_start ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)&has_context[device];
  return (CUresult)make_context(device);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = context_is_current ? (CUcontext)&has_context[current_device] : NULL;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  context_is_current = context != NULL;
  if (context) current_device = (bool *)context - has_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = current_device;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "null GPU error";
  return CUDA_SUCCESS;
}

// NVIDIA's libraries that have no stand-in (CUPTI, cuFFT, cuSOLVER) start here, and must fail cleanly.

CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// Kernels that Triton and NVRTC compile

GIVES(CUresult, cuModuleLoad(CUmodule *out, const char *path), new_handle())
GIVES(CUresult, cuModuleLoadData(CUmodule *out, const void *image), new_handle())
GIVES(CUresult,
      cuModuleLoadDataEx(CUmodule *out, const void *image, unsigned count, CUjit_option *options,
                         void **values),
      new_handle())
GIVES(CUresult, cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name), new_handle())
GIVES(CUresult,
      cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, CUfunction kernel, int threads, size_t shared),
      BLOCKS_PER_MULTIPROCESSOR)

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    *value = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = REGISTERS_PER_THREAD;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

// Memory

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  return (CUresult)cudaMalloc((void **)address, size);
}
CUresult cuMemFree(CUdeviceptr address) { return (CUresult)cudaFree((void *)address); }

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  return (CUresult)cudaMemGetInfo(free_bytes, total_bytes);
}

// Expandable segments reserve addresses, which is free, and then create the pages behind them.

struct pages {
  int gpu;
  long bytes;
};

GIVES(CUresult,
      cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties,
                                    CUmemAllocationGranularity_flags option),
      PAGE_BYTES)

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  *address = (CUdeviceptr)map_block(size, current_device);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  unmap_block((void *)address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  int gpu = visible_gpus[properties->location.id];
  if (!charge(gpu, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  struct pages *pages = malloc(sizeof *pages);
  *pages = (struct pages){gpu, size};
  *handle = (CUmemGenericAllocationHandle)pages;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  struct pages *pages = (struct pages *)handle;
  charge(pages->gpu, -pages->bytes);
  free(pages);
  return CUDA_SUCCESS;
}
