// FP8 tensor cores, from sm_89 on. A uint32 holds four values, and the B operand is always E4M3.
#pragma once

#include "common/ptx.cuh"

#define MMA_M16N8K32(type, sums, a, b)                                            \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." type                               \
      ".e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

struct Float8E4m3 {
  static DEVICE uint32 round(float2 low, float2 high) {
    uint32 four;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(four)
        : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
    return four;
  }
  // From pairs of fp16 values.
  static DEVICE uint32 from_pairs(uint32 low, uint32 high) {
    uint32 four;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
        "  cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(four)
        : "r"(low), "r"(high));
    return four;
  }
  static DEVICE void mma(float* sums, const uint32* a, const uint32* b) {
    MMA_M16N8K32("e4m3", sums, a, b);
  }
};

struct Float8E5m2 {
  // It is the high byte of an fp16 value.
  static DEVICE uint32 from_pairs(uint32 low, uint32 high) {
    return permute_bytes(low, high, 0x7531);
  }
  static DEVICE void mma(float* sums, const uint32* a, const uint32* b) {
    MMA_M16N8K32("e5m2", sums, a, b);
  }
};
