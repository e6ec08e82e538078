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

// Returns 0, or 1 for want of memory.
int fp4kit_multiply(const InstructionSet* set, Parallel* parallel, const void* task_bytes) {
  Job job = {0};
  const Task* task = memcpy(&job.task, task_bytes, sizeof job.task);
  const int chunk = 8 * set->lanes;
  const int64_t padded = (task->columns + chunk - 1) / chunk * chunk;
  float* ordered = aligned_alloc(64, task->tokens * padded * sizeof(float));
  if (!ordered) return 1;
  for (int64_t token = 0; token < task->tokens; ++token) {
    for (int64_t start = 0; start < padded; start += chunk) {
      for (int i = 0; i < chunk; ++i) {
        const int64_t source = token * task->columns + start + i;
        ordered[token * padded + start + i % 8 * set->lanes + i / 8] =
            start + i < task->columns ? load_value(task, task->x, source) : 0;
      }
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
  run(set->expand, &job, parallel);
  return 0;
}
