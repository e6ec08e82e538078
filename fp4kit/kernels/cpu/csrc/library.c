// The entry points, called through ctypes. Nothing here links against Python, torch or OpenMP.
#include <stdlib.h>
#include <string.h>

#include "task.h"

// OpenMP's GOMP_parallel. The caller passes torch's own, so that both use the same threads.
typedef void Parallel(void (*work)(void*), void* shared, unsigned threads, unsigned flags);

// Null if this processor lacks it.
const InstructionSet* fp4kit_instruction_set(const char* name) {
#ifdef __x86_64__
  const int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const int has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (strcmp(name, "avx512bf16") == 0 && has_avx512 && __builtin_cpu_supports("avx512bf16")) {
    return &kAvx512Bf16;
  }
  if (strcmp(name, "avx512") == 0 && has_avx512) return &kAvx512;
  if (strcmp(name, "avx2") == 0 && has_avx2) return &kAvx2;
#endif
  return strcmp(name, "portable") == 0 ? &kPortable : NULL;
}

static void run(void (*work)(void*), Job* job, Parallel* parallel) {
  if (parallel && job->task.threads > 1) {
    parallel(work, job, job->task.threads, 0);
  } else {
    work(job);
  }
}

// One chunk of x, padded with zeros, in the order that the codes decode to.
static void order_floats(const Task* task, int64_t first, int count, int lanes, float* chunk) {
  for (int i = 0; i < 8 * lanes; ++i) {
    chunk[i % 8 * lanes + i / 8] = i < count ? load_value(task, task->x, first + i) : 0;
  }
}

static void order_pairs(const Task* task, int64_t first, int count, int lanes, uint16_t* chunk) {
  for (int i = 0; i < 8 * lanes; ++i) {
    const uint16_t value = i < count ? ((const uint16_t*)task->x)[first + i] : 0;
    chunk[(i % 4 * lanes + i / 8) * 2 + i / 4 % 2] = value;
  }
}

// Returns 0, or 1 for want of memory.
int fp4kit_multiply(const InstructionSet* set, Parallel* parallel, const void* task_bytes) {
  Job job = {0};
  const Task* task = memcpy(&job.task, task_bytes, sizeof job.task);
  if (set->base && !task->is_bfloat) set = set->base;
  const int chunk = 8 * set->lanes, chunk_bytes = chunk * (set->base ? 2 : 4);
  const int64_t chunks = (task->columns + chunk - 1) / chunk;
  char* ordered = aligned_alloc(64, task->tokens * chunks * chunk_bytes);
  if (!ordered) return 1;
  for (int64_t index = 0; index < task->tokens * chunks; ++index) {
    const int64_t start = index % chunks * chunk, first = index / chunks * task->columns + start;
    void* target = ordered + index * chunk_bytes;
    if (set->base) {
      order_pairs(task, first, task->columns - start, set->lanes, target);
    } else {
      order_floats(task, first, task->columns - start, set->lanes, target);
    }
  }
  job.ordered_x = ordered;
  run(set->multiply, &job, parallel);
  free(ordered);
  return 0;
}

int fp4kit_expand(const InstructionSet* set, Parallel* parallel, const void* task_bytes) {
  Job job = {0};
  memcpy(&job.task, task_bytes, sizeof job.task);
  run((set->base ? set->base : set)->expand, &job, parallel);
  return 0;
}
