// NVML, libnvidia-ml. Torch brings no header for it, so the types here follow pynvml's.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

typedef enum {
  SUCCESS = 0,
  INVALID_ARGUMENT = 2,
  NOT_SUPPORTED = 3,
  NOT_FOUND = 6,
  INSUFFICIENT_SIZE = 7,
  DRIVER_NOT_LOADED = 9,
} Result;

// A GPU's number plus one, or SLICE for the MIG slice that GPU 0 may be.
typedef long Handle;
#define SLICE (MAX_GPUS + 1)

struct memory {
  long total, free, used;
};

struct memory_v2 {
  unsigned version;
  long total, reserved, free, used;
};

struct process_v3 {
  struct holder holder;
  unsigned gpu_instance, compute_instance;
};

struct fabric {
  unsigned version;
  char cluster_status_clique_and_state[25];
};

static int gpu_of(Handle handle) { return handle == SLICE ? 0 : handle - 1; }

// Starting and stopping

int nullgpu_nvml_users;  // tests read this, to see that each start has its stop

Result nvmlInitWithFlags(unsigned flags) {
  if (!setting("NULLGPU_NVML", 1)) return DRIVER_NOT_LOADED;
  __sync_add_and_fetch(&nullgpu_nvml_users, 1);
  return SUCCESS;
}

Result nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
Result nvmlInit(void) { return nvmlInitWithFlags(0); }

Result nvmlShutdown(void) {
  __sync_sub_and_fetch(&nullgpu_nvml_users, 1);
  return SUCCESS;
}

const char *nvmlErrorString(Result result) { return "null GPU error"; }
Result nvmlSystemGetCudaDriverVersion_v2(int *version) { return (Result)cudaDriverGetVersion(version); }

Result nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "580.0.0");
  return SUCCESS;
}

// Finding a GPU

Result nvmlDeviceGetCount_v2(unsigned *count) {
  *count = gpu_count();
  return SUCCESS;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned gpu, Handle *handle) {
  *handle = gpu + 1;
  return gpu < (unsigned)gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char *address, Handle *handle) {
  *handle = strtol(strchr(address, ':') + 1, NULL, 16);  // the bus is numbered as the handle is
  return SUCCESS;
}

Result nvmlDeviceGetHandleByUUID(const char *wanted, Handle *handle) {
  const char *slice = text_setting("NULLGPU_MIG", NULL);
  // After the prefix, a slice and a GPU never have the same UUID.
  if (slice && strlen(wanted) > 4 && !strcmp(wanted + 4, slice + 4)) {
    *handle = SLICE;
    return strcmp(wanted, slice) ? NOT_FOUND : SUCCESS;
  }
  for (int gpu = 0; gpu < gpu_count(); gpu++) {
    char uuid[UUID_CHARS];
    gpu_uuid(gpu, uuid);
    if (!strcmp(uuid, wanted)) return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
  }
  return NOT_FOUND;
}

// What it is

Result nvmlDeviceGetUUID(Handle handle, char *text, unsigned size) {
  gpu_uuid(gpu_of(handle), text);
  return SUCCESS;
}

Result nvmlDeviceGetName(Handle handle, char *text, unsigned size) {
  snprintf(text, size, "%s", gpu_name());
  return SUCCESS;
}

Result nvmlDeviceGetComputeMode(Handle handle, int *mode) {
  *mode = device_attribute(cudaDevAttrComputeMode);
  return SUCCESS;
}

Result nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
  *major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  *minor = device_attribute(cudaDevAttrComputeCapabilityMinor);
  return SUCCESS;
}

// It is linked to no other GPU.

Result nvmlDeviceGetNvLinkRemoteDeviceType(Handle handle, unsigned link, int *type) { return NOT_SUPPORTED; }
Result nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle handle, unsigned link, void *info) { return NOT_SUPPORTED; }

Result nvmlDeviceGetGpuFabricInfoV(Handle handle, struct fabric *fabric) {
  memset(fabric->cluster_status_clique_and_state, 0, sizeof fabric->cluster_status_clique_and_state);
  return SUCCESS;
}

// Its memory. Unlike CUDA's total, NVML's includes what the driver reserves.

Result nvmlDeviceGetMemoryInfo_v2(Handle handle, struct memory_v2 *memory) {
  if (device_attribute(cudaDevAttrIntegrated)) return NOT_SUPPORTED;
  long usable = capacity(gpu_of(handle)) * (handle == SLICE ? 1 : setting("NULLGPU_SLICES", 1));
  memory->reserved = setting("NULLGPU_RESERVE_MIB", 484) * MIB;
  memory->total = usable + memory->reserved;
  memory->used = used_bytes(gpu_of(handle));
  memory->free = usable - memory->used;
  return SUCCESS;
}

Result nvmlDeviceGetMemoryInfo(Handle handle, struct memory *memory) {
  struct memory_v2 newer = {0};
  Result result = nvmlDeviceGetMemoryInfo_v2(handle, &newer);
  *memory = (struct memory){newer.total, newer.free, newer.total - newer.free};
  return result;
}

static Result list_processes(Handle handle, unsigned *count, void *entries, size_t entry_size) {
  struct holder found[MAX_PROCESSES];
  unsigned room = *count;
  *count = setting("NULLGPU_NVML_PROCESSES", 1) ? holders(gpu_of(handle), found) : 0;
  if (*count > room) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < *count; i++) found[i].pid += setting("NULLGPU_PID_OFFSET", 0);
  for (unsigned i = 0; i < *count; i++) memcpy((char *)entries + i * entry_size, &found[i], sizeof *found);
  return SUCCESS;
}

Result nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned *count, struct holder *entries) {
  return list_processes(handle, count, entries, sizeof *entries);
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, struct process_v3 *entries) {
  return list_processes(handle, count, entries, sizeof *entries);
}
