// What the stand-ins for NVIDIA's libraries share: settings, the GPUs' memory, and this process's contexts.
// A "gpu" is numbered as the machine has it, and a "device" as CUDA_VISIBLE_DEVICES shows it.
#pragma once
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>

#define MIB (1L << 20)
#define PAGE_BYTES (2 * MIB)  // the driver hands out memory in pages of this size
#define MAX_GPUS 8
#define MAX_PROCESSES 256
#define UUID_CHARS 41
#define CUDA_13 13000
#define BLOCKS_PER_MULTIPROCESSOR 2  // of every kernel
#define REGISTERS_PER_THREAD 32      // likewise
#define HOST (-1)                    // the device of pinned memory

// Returns an error from the calling function, and leaves it for cudaGetLastError.
#define TRY(call)                                  \
  do {                                             \
    cudaError_t error_ = (call);                   \
    if (error_) return (int)(last_error = error_); \
  } while (0)
#define NEED_CONTEXT() TRY(make_context(current_device))

// Defines a function that needs a context, and only gives a value through its parameter `out`.
#define GIVES(result, signature, value) \
  result signature {                    \
    NEED_CONTEXT();                     \
    *out = (value);                     \
    return 0;                           \
  }

struct block {
  char *address;
  size_t size;
  int device;
};

struct holder {
  long pid, bytes;
};

// The library is preloaded, so these names must not take the place of anyone else's.
#pragma GCC visibility push(hidden)

// settings.c. Settings are read at each use, so a fork can choose its own before it starts CUDA.
double setting(const char *name, double fallback);
const char *text_setting(const char *name, const char *fallback);
long capacity(int gpu);
int capability(void);  // 86 is 8.6
int gpu_count(void);
const char *gpu_name(void);
void gpu_uuid(int gpu, char text[UUID_CHARS]);
int device_attribute(enum cudaDeviceAttr attribute);
void log_line(int level, const char *format, ...);

// memory.c: what all processes hold.
const char *state_path(void);
bool charge(int gpu, long bytes);  // false if there is no room; negative bytes give memory back
long used_bytes(int gpu);
int holders(int gpu, struct holder found[MAX_PROCESSES]);

// memory.c: this process's addresses.
void *map_block(size_t size, int device);
struct block find_block(const void *address);  // all zero if there is none
struct block unmap_block(const void *address);

// context.c
extern int visible_gpus[MAX_GPUS], device_count;
extern bool has_context[MAX_GPUS], forked_after_start;
extern cudaError_t sticky_error;
extern __thread int current_device;
extern __thread bool context_is_current;
extern __thread cudaError_t last_error;
cudaError_t start_cuda(void);
cudaError_t make_context(int device);
bool pay_for_handle(void);  // of cuBLAS or cuDNN; false if there is no room
cudaError_t pay_for_kernels(void);
void *new_handle(void);

#pragma GCC visibility pop
