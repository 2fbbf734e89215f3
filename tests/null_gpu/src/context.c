// Starting CUDA in a process, and its context on each device.
#include <ctype.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "state.h"

int visible_gpus[MAX_GPUS], device_count;
bool has_context[MAX_GPUS], forked_after_start;
cudaError_t sticky_error;
__thread int current_device;
__thread bool context_is_current;
__thread cudaError_t last_error;
static bool started;

static void after_fork(void) { forked_after_start = started; }
__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }

// An entry of CUDA_VISIBLE_DEVICES is a number, or the start of a UUID. Returns -1 if there is no such GPU.
static int gpu_called(const char *entry) {
  if (isdigit(*entry)) return atoi(entry) < gpu_count() ? atoi(entry) : -1;
  if (!strcmp(entry, text_setting("NULLGPU_MIG", ""))) return 0;
  for (int gpu = 0; gpu < gpu_count(); gpu++) {
    char uuid[UUID_CHARS];
    gpu_uuid(gpu, uuid);
    if (!strncmp(uuid, entry, strlen(entry))) return gpu;
  }
  return -1;
}

static void find_visible_gpus(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) {
    for (; device_count < gpu_count(); device_count++) visible_gpus[device_count] = device_count;
    return;
  }
  char *entries = strdup(visible), *rest;
  for (char *entry = strtok_r(entries, ",", &rest); entry; entry = strtok_r(NULL, ",", &rest)) {
    if (gpu_called(entry) < 0 || device_count == MAX_GPUS) break;
    visible_gpus[device_count++] = gpu_called(entry);
  }
  free(entries);
}

// As in the driver, CUDA_VISIBLE_DEVICES is read once, and a later fork cannot use CUDA.
cudaError_t start_cuda(void) {
  if (forked_after_start) return cudaErrorInitializationError;
  if (!started) {
    log_line(1, "init");
    find_visible_gpus();
    started = true;
  }
  return device_count ? cudaSuccess : cudaErrorNoDevice;
}

// The file grows by a byte for each context that any process makes.
static void count_context(void) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s.contexts", state_path());
  FILE *file = fopen(path, "a");
  if (!file) return;
  fputc('.', file);
  fclose(file);
}

cudaError_t make_context(int device) {
  cudaError_t error = start_cuda() ?: sticky_error;
  if (error) return error;
  if (!has_context[device]) {
    int gpu = visible_gpus[device];
    if (device_attribute(cudaDevAttrComputeMode) && used_bytes(gpu)) return cudaErrorDevicesUnavailable;
    if (!charge(gpu, setting("NULLGPU_CONTEXT_MIB", 400) * MIB)) return cudaErrorMemoryAllocation;
    has_context[device] = true;
    log_line(1, "context on GPU %d", gpu);
    count_context();
    usleep(setting("NULLGPU_CONTEXT_MS", 0) * 1000);
  }
  context_is_current = true;
  return cudaSuccess;
}

bool pay_for_handle(void) {
  if (make_context(current_device)) return false;
  return charge(visible_gpus[current_device], setting("NULLGPU_HANDLE_MIB", 0) * MIB);
}

// A context grows when it runs its first kernel.
cudaError_t pay_for_kernels(void) {
  static bool is_paid[MAX_GPUS];
  if (is_paid[current_device]) return cudaSuccess;
  is_paid[current_device] = charge(visible_gpus[current_device], setting("NULLGPU_KERNELS_MIB", 0) * MIB);
  return is_paid[current_device] ? cudaSuccess : cudaErrorMemoryAllocation;
}

// A stream, an event or the like. Nothing is behind it.
void *new_handle(void) {
  static long last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}

// Tests call this to stage a device-side assert.
void nullgpu_assert(void) { sticky_error = cudaErrorAssert; }

// The body of each function that torch imports and that is not written here. See build.py.
int nullgpu_stub(const char *name, int needs_context) {
  log_line(2, "stub %s", name);
  if (needs_context) NEED_CONTEXT();
  return 0;
}
