// What kind of GPU this is, from the NULLGPU_ variables.
#include <cuda.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "state.h"

const char *text_setting(const char *name, const char *fallback) {
  const char *value = getenv(name);
  return value && *value ? value : fallback;
}

double setting(const char *name, double fallback) {
  const char *value = text_setting(name, NULL);
  return value ? atof(value) : fallback;
}

// The setting is one size, or a list with commas. Its last holds for all further GPUs.
long capacity(int gpu) {
  const char *sizes = text_setting("NULLGPU_MIB", "24080");
  for (; gpu > 0 && strchr(sizes, ','); gpu--) sizes = strchr(sizes, ',') + 1;
  return atof(sizes) * MIB;
}

int capability(void) { return setting("NULLGPU_CC", 86); }
const char *gpu_name(void) { return text_setting("NULLGPU_NAME", "Null GPU"); }

int gpu_count(void) {
  int count = setting("NULLGPU_COUNT", 1);
  return count < MAX_GPUS ? count : MAX_GPUS;
}

// cudaGetDeviceProperties gives the same bytes.
void gpu_uuid(int gpu, char text[UUID_CHARS]) {
  snprintf(text, UUID_CHARS, "GPU-%02x111111-1111-1111-1111-111111111111", (unsigned char)(0xa0 + gpu));
}

static int shared_bytes_per_block(int cc) {
  if (cc >= 90 && cc < 120) return 227 * 1024;
  if (cc == 80) return 163 * 1024;
  return cc > 80 ? 99 * 1024 : 64 * 1024;
}

static int threads_per_multiprocessor(int cc) {
  if (cc == 75) return 1024;
  return cc == 86 || cc == 89 || cc >= 120 ? 1536 : 2048;
}

// The driver numbers its attributes as the runtime does.
int device_attribute(enum cudaDeviceAttr attribute) {
  switch ((int)attribute) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return setting("NULLGPU_SMS", 82);
    case cudaDevAttrIntegrated: return setting("NULLGPU_INTEGRATED", 0);
    case cudaDevAttrComputeMode: return setting("NULLGPU_EXCLUSIVE", 0) ? cudaComputeModeExclusiveProcess : 0;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return threads_per_multiprocessor(capability());
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_bytes_per_block(capability());
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes_per_block(capability()) + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 * 1024;
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrTotalConstantMemory:
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 16;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 384;
    case cudaDevAttrL2CacheSize: return 6 * MIB;
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrMemoryPoolsSupported:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

void log_line(int level, const char *format, ...) {
  if (setting("NULLGPU_LOG", 0) < level) return;
  char line[256];
  va_list values;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  fprintf(stderr, "[nullgpu] %d: %s\n", getpid(), line);
}
