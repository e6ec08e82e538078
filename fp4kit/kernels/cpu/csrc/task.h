// What the kernel is asked to do. It reads the standard, unshuffled bytes.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

// library.py reads the fields from here. Each is a pointer or an int64_t.
typedef struct {
  const uint8_t* codes;      // [rows, columns * code_bits / 8]
  const void* scales;        // [rows, blocks]; for block FP8, two rows for each run of 8
  const float* multipliers;  // [rows]
  const void* x;             // [tokens, columns]
  const void* bias;          // [rows], or null
  void* y;                   // [tokens, rows]; for an expansion, [rows, padded columns]
  int64_t tokens, rows, columns;
  int64_t code_bits, block;  // a block of 0 is a whole row
  int64_t is_bfloat;         // whether x, bias and y are; else they are float32
  int64_t fits_bfloat;       // whether each code times its scale is a normal number in bf16
  int64_t skipped_rows;      // of block FP8's first run, which lie before row 0
  int64_t threads;
} Task;

// What the threads share. Each row is one thread's alone, so their number changes no result.
typedef struct {
  Task task;
  const void* ordered_x;  // its columns padded, and in the order that chunks decode to
  atomic_llong next_row;
} Job;

enum { kMostTokenVectors = 8 };  // that multiply_panels takes

typedef struct InstructionSet {
  int lanes;                           // of float32 in a vector
  void (*multiply)(void* job);         // x is [tokens, columns]
  void (*multiply_panels)(void* job);  // x is [tokens / lanes, columns, lanes]
  void (*expand)(void* job);
  // If set, this one multiplies pairs of bf16, and leaves all else to that one.
  const struct InstructionSet* base;
} InstructionSet;

extern const InstructionSet kPortable, kAvx2, kAvx512, kAvx512Bf16;

static inline float load_value(const Task* task, const void* values, int64_t index) {
  if (!task->is_bfloat) return ((const float*)values)[index];
  const union {
    uint32_t bits;
    float value;
  } wide = {(uint32_t)((const uint16_t*)values)[index] << 16};
  return wide.value;
}

static inline float load_bias(const Task* task, int64_t row) {
  return task->bias ? load_value(task, task->bias, row) : 0;
}

static inline uint16_t to_bfloat(float value) {
  const union {
    float value;
    uint32_t bits;
  } wide = {value};
  const uint32_t to_even = wide.bits + 0x7FFF + (wide.bits >> 16 & 1);
  return value != value ? 0x7FC0 : to_even >> 16;
}

static inline void store_result(const Task* task, int64_t token, int64_t row, float sum) {
  const float value = sum * task->multipliers[row] + load_bias(task, row);
  if (task->is_bfloat) {
    ((uint16_t*)task->y)[token * task->rows + row] = to_bfloat(value);
  } else {
    ((float*)task->y)[token * task->rows + row] = value;
  }
}
