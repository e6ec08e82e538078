// From a row's bytes to vectors of floats, a chunk of 8 * LANES columns at a time.
//
// In FP4, lane i of a chunk holds its columns 8i to 8i + 7, one in each vector. They share a scale,
// so that can be applied once, to their sum. x is put in the same order beforehand.
//
//     vector 0:  0  8 16 24 ...
//     vector 1:  1  9 17 25 ...
//
// In FP8 the columns keep their order.
#include <string.h>

#include "task.h"

#define INLINE static inline __attribute__((always_inline)) TARGET

enum {
  kChunk = 8 * LANES,
  kSpan = 2048,  // the most columns whose scales are decoded together
};

// A constant wherever it is passed, so that each format gets a loop of its own.
typedef struct {
  int code_bits;  // E2M1 or E4M3
  int block;      // 16 has E4M3 scales, 32 exponents, and 128 floats
} Format;

#define WITH_FP4_FORMAT(task, function, ...)                    \
  ((task)->block == 16 ? function(__VA_ARGS__, (Format){4, 16}) \
                       : function(__VA_ARGS__, (Format){4, 32}))
#ifdef PAIRS
#define WITH_FORMAT WITH_FP4_FORMAT
#else
#define WITH_FORMAT(task, function, ...)                                 \
  ((task)->code_bits == 4 ? WITH_FP4_FORMAT(task, function, __VA_ARGS__) \
   : (task)->block == 32  ? function(__VA_ARGS__, (Format){8, 32})       \
                          : function(__VA_ARGS__, (Format){8, 128}))
#endif

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t count_runs(int64_t things, int64_t run) { return (things + run - 1) / run; }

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
  uint8_t last_chunk[kChunk];  // if the row ends inside it: padded with zeros
} Span;

INLINE void open_span(Span* span, const Task* task, int64_t row, int64_t start, int width,
                      Format format) {
  const int blocks = count_runs(width, format.block);
  // Block FP8's even rows share their scales within a run of 8, as do the odd (row_groups.py).
  const uint64_t place = row + task->skipped_rows;
  const int64_t group = format.block < 128 ? row : (int64_t)(place / 8 * 2 + place % 2);
  const int64_t first = group * count_runs(task->columns, format.block) + start / format.block;
  const uint8_t* restrict bytes = task->scales;
  const float* restrict floats = task->scales;
  float* restrict decoded = span->scales;
  int i = 0;
#ifdef SCALES_AT_ONCE
  // The last run overlaps the one before, so that no scale is left for the scalar loop.
  for (; format.block < 128 && blocks >= SCALES_AT_ONCE && i < blocks; i += SCALES_AT_ONCE) {
    const int block = least(i, blocks - SCALES_AT_ONCE);
    decode_scales(bytes + first + block, format.block, decoded + block);
  }
#endif
  for (; i < blocks; ++i) {
    decoded[i] = format.block < 128 ? decode_scale(bytes[first + i], format.block)
                                    : floats[task->block ? first + i : row];
  }
  const int per_byte = 8 / format.code_bits;
  span->codes = task->codes + (row * task->columns + start) / per_byte;
  if (width % kChunk) {
    memset(decoded + blocks, 0, sizeof(Floats));
    memset(span->last_chunk, 0, sizeof span->last_chunk);
    memcpy(span->last_chunk, span->codes + width / kChunk * kChunk / per_byte,
           width % kChunk / per_byte);
  }
}

#ifndef PAIRS
// E4M3's bits under float16's are worth 2^-8 of the code, zero and subnormals included.
INLINE Floats decode_bytes(const uint8_t* codes, const float* scales, int column, int block,
                           Floats* values) {
  typedef int8_t Bytes __attribute__((vector_size(2 * LANES)));
  typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
  for (int j = 0; j < 8; j += 2) {
    Bytes bytes;
    memcpy(&bytes, codes + j * LANES, sizeof bytes);
    const Shorts halves = __builtin_convertvector(bytes, Shorts) * 128 & ~0x4000;
    for (int i = 0; i < 2; ++i) {
      values[j + i] = widen_halves((const char*)&halves + 2 * LANES * i);
      // A chunk may span several of MXFP8's blocks, but only one of any other.
      if (block == 32) values[j + i] *= scales[column / 32 + (j + i) * LANES / 32];
    }
  }
  return (Floats){0} + 256 * (block == 32 ? 1 : scales[column / block]);
}
#endif

// The chunk's codes into `values`. Returns each lane's scale.
INLINE Floats decode_chunk(const Span* span, int column, int width, Format format, Floats* values) {
  const uint8_t* codes = span->codes + column / (8 / format.code_bits);
  __builtin_prefetch(codes + 8192, 0, 2);
  if (column + kChunk > width) codes = span->last_chunk;
#ifndef PAIRS
  if (format.code_bits == 8) return decode_bytes(codes, span->scales, column, format.block, values);
#endif
  decode_codes(codes, values);
  return spread_scales(span->scales + column / format.block, format.block / 8);
}

// Claims the next `count` rows for this thread, if any are left.
static inline int claim_rows(Job* job, int count, int64_t* first, int64_t* end) {
  *first = atomic_fetch_add_explicit(&job->next_row, count, memory_order_relaxed);
  *end = least(*first + count, job->task.rows);
  return *first < *end;
}
