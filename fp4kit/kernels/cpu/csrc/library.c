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

static void run(void (*work)(void*), void* shared, int threads, Parallel* parallel) {
  if (parallel && threads > 1) {
    parallel(work, shared, threads, 0);
  } else {
    work(shared);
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
  for (int lane = 0; lane < lanes; ++lane) {
    // FP4 has whole blocks, so a lane's eight columns are all there or all padding.
    static const uint16_t padding[8];
    const uint16_t* x = 8 * lane < count ? (const uint16_t*)task->x + first + 8 * lane : padding;
    for (int j = 0; j < 4; ++j)
      chunk[(j * lanes + lane) * stride] = x[j] | (uint32_t)x[j + 4] << 16;
  }
}

// x on its way into the kernel's order. Its threads take turns at the chunks.
typedef struct {
  const Task* task;
  const InstructionSet* set;
  int together;            // tokens that lie side by side
  int64_t tokens, padded;  // both padded
  void* ordered;
  atomic_llong next_column;
} Ordering;

static void order_x(void* shared) {
  Ordering* ordering = shared;
  const Task* task = ordering->task;
  const int lanes = ordering->set->lanes, together = ordering->together;
  const int has_pairs = ordering->set->base != NULL;
  int64_t start;
  while ((start = atomic_fetch_add(&ordering->next_column, 8 * lanes)) < ordering->padded) {
    for (int64_t token = 0; token < ordering->tokens; ++token) {
      const int64_t first = token * task->columns + start;
      const int64_t column = token / together * ordering->padded + start;
      const int64_t place = (has_pairs ? column / 2 : column) * together + token % together;
      const int count = token < task->tokens ? task->columns - start : 0;
      if (has_pairs) {
        order_pairs(task, first, count, lanes, together, (uint32_t*)ordering->ordered + place);
      } else {
        order_floats(task, first, count, lanes, together, (float*)ordering->ordered + place);
      }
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
  Ordering ordering = {task, set, together, tokens, padded, ordered, 0};
  run(order_x, &ordering, in_panels ? task->threads : 1, parallel);
  job.ordered_x = ordered;
  run(in_panels ? set->multiply_panels : set->multiply, &job, task->threads, parallel);
  free(ordered);
  return 0;
}

int fp4kit_expand(const InstructionSet* set, Parallel* parallel, const void* task_bytes) {
  Job job = {0};
  memcpy(&job.task, task_bytes, sizeof job.task);
  run((set->base ? set->base : set)->expand, &job, job.task.threads, parallel);
  return 0;
}
