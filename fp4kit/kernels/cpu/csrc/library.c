// The entry points, called through ctypes. Nothing here links against Python, torch or OpenMP.
#include <stdlib.h>
#include <string.h>

#include "task.h"

// OpenMP's GOMP_parallel. The caller passes torch's own, so that both use the same threads.
typedef void Parallel(void (*work)(void*), void* shared, unsigned threads, unsigned flags);

// Null if this processor lacks it.
const InstructionSet* fp4kit_instruction_set(const char* name) {
#ifdef __x86_64__
  // Whatever has these two has F16C, for which clang has no test.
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
static void order_floats(const Task* task, int64_t first, int count, int lanes, int stride,
                         float* chunk) {
  const int across = task->code_bits == 4 ? 8 : 1, down = task->code_bits == 4 ? 1 : lanes;
  for (int j = 0; j < 8; ++j) {
    for (int lane = 0; lane < lanes; ++lane, chunk += stride) {
      const int column = j * down + lane * across;
      *chunk = column < count ? load_value(task, task->x, first + column) : 0;
    }
  }
}

static void order_pairs(const Task* task, int64_t first, int count, int lanes, int stride,
                        uint32_t* chunk) {
  const uint16_t* x = task->x;
  for (int j = 0; j < 4; ++j) {
    // FP4 has whole blocks, so a lane's eight columns are all there or all padding.
    for (int column = j; column < 8 * lanes; column += 8, chunk += stride) {
      *chunk = column < count ? x[first + column] | (uint32_t)x[first + column + 4] << 16 : 0;
    }
  }
}

int fp4kit_most_tokens(const InstructionSet* set) { return kMostTokenVectors * set->lanes; }

// Returns 0, or 1 for want of memory.
int fp4kit_multiply(const InstructionSet* set, Parallel* parallel, const void* task_bytes) {
  Job job = {0};
  const Task* task = memcpy(&job.task, task_bytes, sizeof job.task);
  // Panels cost the same for any part of a vector of tokens.
  const int in_panels = task->tokens > 4 && 2 * task->tokens > set->lanes;
  const int has_pairs =
      task->is_bfloat && task->code_bits == 4 && (!in_panels || task->fits_bfloat);
  if (set->base && !has_pairs) set = set->base;
  const int together = in_panels ? set->lanes : 1, chunk = 8 * set->lanes;
  const int64_t padded = (task->columns + chunk - 1) / chunk * chunk;
  const int64_t tokens = (task->tokens + together - 1) / together * together;
  void* ordered = aligned_alloc(64, tokens * padded * (set->base ? 2 : 4));
  if (!ordered) return 1;
  for (int64_t start = 0; start < padded; start += chunk) {
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t first = token * task->columns + start;
      const int64_t column = token / together * padded + start;
      const int64_t place = (set->base ? column / 2 : column) * together + token % together;
      const int count = token < task->tokens ? task->columns - start : 0;
      if (set->base) {
        order_pairs(task, first, count, set->lanes, together, (uint32_t*)ordered + place);
      } else {
        order_floats(task, first, count, set->lanes, together, (float*)ordered + place);
      }
    }
  }
  job.ordered_x = ordered;
  run(in_panels ? set->multiply_panels : set->multiply, &job, parallel);
  free(ordered);
  return 0;
}

int fp4kit_expand(const InstructionSet* set, Parallel* parallel, const void* task_bytes) {
  Job job = {0};
  memcpy(&job.task, task_bytes, sizeof job.task);
  run((set->base ? set->base : set)->expand, &job, parallel);
  return 0;
}
