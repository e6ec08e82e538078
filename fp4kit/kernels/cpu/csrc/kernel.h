// The kernel, included once for each instruction set. That file first defines:
//
//   LANES, ROWS     float32 in a vector; rows that share each load of x
//   TARGET          the attribute that enables its instructions
//   Floats          its vector type
//   decode_codes    4 * LANES bytes, a chunk, to eight vectors
//   spread_scales   a few scales to a vector, each over 2 or 4 lanes
//   PAIRS, dot      only if its vectors hold pairs of bf16, four to a chunk
//   add_lanes       the sum of a vector
//
// Lane i of a chunk holds its columns 8i to 8i + 7, one in each vector. They share a scale, so that
// is applied once, to their sum. x is put in the same order beforehand.
//
//     vector 0:  0  8 16 24 ...
//     vector 1:  1  9 17 25 ...
#include <string.h>

#include "task.h"

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));

enum {
  kChunk = 8 * LANES,
  kSpan = 2048,  // columns whose scales are decoded together
  kTokens = 4,   // that share each decoded chunk
  kRowsAtOnce = 32,
};

#ifdef PAIRS
enum { kVectors = 4 };
#else
enum { kVectors = 8 };

INLINE Floats dot(const Floats* values, const Floats* x) {
  Floats sum = values[0] * x[0];
  for (int j = 1; j < kVectors; ++j) sum += values[j] * x[j];
  return sum;
}
#endif

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// NaN scales, which stand only over zeros, come out finite. Masks keep the loops vectorized.
INLINE float decode_scale(uint32_t byte, int block) {
  if (block == 32) return from_bits((byte - (byte == 255)) << 23 | (uint32_t)(byte == 0) << 22);
  const uint32_t sign = (byte & 0x80) << 24, is_subnormal = -(uint32_t)((byte & 0x78) == 0);
  const uint32_t bits = ((byte & 0x7F) << 20) + (120 << 23) + (is_subnormal & 1 << 23);
  return from_bits(sign | bits) - from_bits(is_subnormal & (sign | 121 << 23));
}

// Part of a row.
typedef struct {
  const uint8_t* codes;
  float scales[kSpan / 16 + LANES];
  uint8_t last_chunk[kChunk / 2];  // if the row ends inside it: padded with zeros
} Span;

INLINE void open_span(Span* span, const Task* task, int64_t row, int64_t start, int width,
                      int block) {
  const uint8_t* restrict scales = task->scales + (row * task->columns + start) / block;
  float* restrict decoded = span->scales;
  for (int i = 0; i < width / block; ++i) decoded[i] = decode_scale(scales[i], block);
  span->codes = task->codes + (row * task->columns + start) / 2;
  if (width % kChunk) {
    memset(decoded + width / block, 0, sizeof(Floats));
    memset(span->last_chunk, 0, sizeof span->last_chunk);
    memcpy(span->last_chunk, span->codes + width / kChunk * kChunk / 2, width % kChunk / 2);
  }
}

// The chunk's codes into `values`. Returns each lane's scale.
INLINE Floats decode_chunk(const Span* span, int column, int width, int block, Floats* values) {
  __builtin_prefetch(span->codes + column / 2 + 8192, 0, 2);
  decode_codes(column + kChunk <= width ? span->codes + column / 2 : span->last_chunk, values);
  return spread_scales(span->scales + column / block, block / 8);
}

INLINE void multiply_rows(const Job* job, int64_t row, int64_t first_token, int tokens, int block) {
  const Task* task = &job->task;
  const int64_t padded = (task->columns + kChunk - 1) / kChunk * kChunk;
  Floats sums[ROWS][kTokens] = {0};
  Span spans[ROWS];
  for (int64_t start = 0; start < task->columns; start += kSpan) {
    const int width = least(kSpan, task->columns - start);
    for (int r = 0; r < ROWS; ++r) {
      open_span(&spans[r], task, least(row + r, task->rows - 1), start, width, block);
    }
    for (int column = 0; column < width; column += kChunk) {
      Floats values[ROWS][kVectors], scales[ROWS];
      for (int r = 0; r < ROWS; ++r) {
        scales[r] = decode_chunk(&spans[r], column, width, block, values[r]);
      }
      for (int t = 0; t < tokens; ++t) {
        const int64_t chunk = ((first_token + t) * padded + start + column) / kChunk;
        const Floats* x = (const Floats*)job->ordered_x + chunk * kVectors;
        for (int r = 0; r < ROWS; ++r) sums[r][t] += dot(values[r], x) * scales[r];
      }
    }
  }
  for (int r = 0; r < ROWS; ++r) {
    for (int t = 0; t < tokens && row + r < task->rows; ++t) {
      const float bias = task->bias ? load_value(task, task->bias, row + r) : 0;
      const float result = add_lanes(sums[r][t]) * task->multipliers[row + r] + bias;
      store_result(task, (first_token + t) * task->rows + row + r, result);
    }
  }
}

// Constant counts let the compiler keep every sum in a register.
INLINE void multiply_tokens(const Job* job, int64_t row, int block) {
  for (int64_t token = 0; token < job->task.tokens; token += kTokens) {
    switch (least(kTokens, job->task.tokens - token)) {
      case 1: multiply_rows(job, row, token, 1, block); break;
      case 2: multiply_rows(job, row, token, 2, block); break;
      case 3: multiply_rows(job, row, token, 3, block); break;
      default: multiply_rows(job, row, token, 4, block);
    }
  }
}

// Claims the next rows for this thread, if any are left.
static inline int claim_rows(Job* job, int64_t* first, int64_t* end) {
  *first = atomic_fetch_add_explicit(&job->next_row, kRowsAtOnce, memory_order_relaxed);
  *end = least(*first + kRowsAtOnce, job->task.rows);
  return *first < *end;
}

static TARGET void multiply(void* shared) {
  Job* job = shared;
  for (int64_t row, end; claim_rows(job, &row, &end);) {
    for (; row < end; row += ROWS) {
      job->task.block == 16 ? multiply_tokens(job, row, 16) : multiply_tokens(job, row, 32);
    }
  }
}

#ifndef PAIRS
// Without the row's multiplier, which keeps it exact. In bf16 a lane holds a pair of columns.
INLINE void expand_row(const Task* task, int64_t row, int block) {
  const int64_t padded = (task->columns + kChunk - 1) / kChunk * kChunk;
  char* out = (char*)task->y + row * padded * (task->is_bfloat ? 2 : 4);
  Span span;
  for (int64_t start = 0; start < task->columns; start += kSpan) {
    const int width = least(kSpan, task->columns - start);
    open_span(&span, task, row, start, width, block);
    for (int column = 0; column < width; column += kChunk) {
      Floats values[8];
      const Floats scales = decode_chunk(&span, column, width, block, values);
      for (int j = 0; j < 8; j += 2) {
        const Words even = (Words)(values[j] * scales), odd = (Words)(values[j + 1] * scales);
        const Words first = task->is_bfloat ? even >> 16 | odd : even;
        memcpy(out, &first, sizeof first), out += sizeof first;
        if (!task->is_bfloat) memcpy(out, &odd, sizeof odd), out += sizeof odd;
      }
    }
  }
}

static TARGET void expand(void* shared) {
  Job* job = shared;
  const Task task = job->task;  // a copy that stores to y cannot alias
  for (int64_t row, end; claim_rows(job, &row, &end);) {
    for (; row < end; ++row) {
      task.block == 16 ? expand_row(&task, row, 16) : expand_row(&task, row, 32);
    }
  }
}
#endif
