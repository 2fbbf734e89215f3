// The GPUs' memory. A file that all processes map says how much each holds. The addresses are host memory
// that is hardly ever touched, and so costs nothing.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

#define MAX_BLOCKS (1 << 16)
#define TABLE_LOCK MAX_PROCESSES  // the byte after those of the rows

// A row counts while its process has a POSIX lock on the byte of that number. So the memory of a
// process comes back when it ends, however it ends.
static struct row {
  long pid, bytes[MAX_GPUS];
} *table;
static int table_file, opened_by, own_row;
static struct block blocks[MAX_BLOCKS];
static int block_count;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void renew_mutex(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, renew_mutex); }

static void fail(const char *what) {
  fprintf(stderr, "[nullgpu] %s: %s\n", what, strerror(errno));
  abort();
}

static bool set_lock(int command, short type, int byte) {
  struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
  int failed;
  do failed = fcntl(table_file, command, &lock);
  while (failed && errno == EINTR);
  return !failed;
}

static bool is_locked(int byte) {
  struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
  fcntl(table_file, F_GETLK, &lock);
  return lock.l_type != F_UNLCK;
}

const char *state_path(void) { return text_setting("NULLGPU_STATE", "nullgpu.state"); }

static void open_table(void) {
  size_t size = MAX_PROCESSES * sizeof *table;
  table_file = open(state_path(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (table_file < 0 || ftruncate(table_file, size)) fail(state_path());
  table = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, table_file, 0);
  if (table == MAP_FAILED) fail(state_path());
  opened_by = getpid();
  own_row = -1;
}

static void lock_table(void) {
  pthread_mutex_lock(&mutex);
  if (opened_by != getpid()) open_table();
  set_lock(F_SETLKW, F_WRLCK, TABLE_LOCK);
  for (int row = 0; row < MAX_PROCESSES; row++)
    if (table[row].pid && row != own_row && !is_locked(row)) table[row] = (struct row){0};
}

static void unlock_table(void) {
  set_lock(F_SETLK, F_UNLCK, TABLE_LOCK);
  pthread_mutex_unlock(&mutex);
}

static int claim_row(void) {
  for (int row = 0; row < MAX_PROCESSES; row++)
    if (!table[row].pid && set_lock(F_SETLK, F_WRLCK, row)) {
      table[row].pid = getpid();
      return row;
    }
  fail("too many processes");
  return -1;
}

static long total(int gpu) {
  long bytes = 0;
  for (int row = 0; row < MAX_PROCESSES; row++) bytes += table[row].bytes[gpu];
  return bytes;
}

bool charge(int gpu, long bytes) {
  lock_table();
  if (own_row < 0) own_row = claim_row();
  bool fits = bytes <= 0 || bytes <= capacity(gpu) - total(gpu);
  if (fits) table[own_row].bytes[gpu] += bytes;
  unlock_table();
  return fits;
}

long used_bytes(int gpu) {
  lock_table();
  long bytes = total(gpu);
  unlock_table();
  return bytes;
}

int holders(int gpu, struct holder found[MAX_PROCESSES]) {
  int count = 0;
  lock_table();
  for (int row = 0; row < MAX_PROCESSES; row++)
    if (table[row].bytes[gpu]) found[count++] = (struct holder){table[row].pid, table[row].bytes[gpu]};
  unlock_table();
  return count;
}

// Aligned to a page of the GPU, as the driver's blocks are.
void *map_block(size_t size, int device) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *mapped = mmap(NULL, size + PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) fail("no addresses left");
  size_t skipped = -(uintptr_t)mapped % PAGE_BYTES;
  char *address = mapped + skipped;
  munmap(mapped, skipped);
  munmap(address + size, PAGE_BYTES - skipped);
  madvise(address, size, MADV_NOHUGEPAGE);  // else each small copy would cost the host 2 MiB
  pthread_mutex_lock(&mutex);
  if (block_count == MAX_BLOCKS) fail("too many blocks");
  blocks[block_count++] = (struct block){address, size, device};
  pthread_mutex_unlock(&mutex);
  return address;
}

static struct block look_up(const void *address, bool remove) {
  struct block found = {0};
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < block_count && !found.address; i++)
    if ((uintptr_t)address - (uintptr_t)blocks[i].address < blocks[i].size) {
      found = blocks[i];
      if (remove) blocks[i] = blocks[--block_count];
    }
  pthread_mutex_unlock(&mutex);
  return found;
}

struct block find_block(const void *address) { return look_up(address, false); }

struct block unmap_block(const void *address) {
  struct block found = look_up(address, true);
  if (found.address) munmap(found.address, found.size);
  return found;
}
