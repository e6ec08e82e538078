// The PTX instructions that every supported GPU has, each wrapped once.
#pragma once

#define DEVICE __device__ __forceinline__

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;

constexpr int kWarpSize = 32;
#define kInfinity __int_as_float(0x7F800000)

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle shows the compiler that a warp agrees on it, which frees the uniform registers.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }

DEVICE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Hides where a value came from. The compiler must then keep it in a register, and can neither
// compute it anew in every iteration nor move work on it across this point.
DEVICE void pin(uint32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
template <class T>
DEVICE void pin(T*& value) {
  asm volatile("" : "+l"(value)::"memory");
}
template <class T, int kCount>
DEVICE void pin(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// The sum over the lanes whose indices differ only in the bits from kFirst to below kEnd.
template <int kFirst, int kEnd>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

// An integer that orders as the float does, with NaN above all.
DEVICE uint32 sortable(float value) {
  const uint32 bits = __float_as_uint(value + 0.f);  // one zero, and one NaN
  return bits ^ (int(bits) >> 31 | 0x80000000u);
}

DEVICE float from_sortable(uint32 key) {
  return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000u));
}

// True for the last of `count` callers, who then sees what their blocks wrote before. The counter
// ends as it began, at zero.
DEVICE bool is_last_to_arrive(uint32* counter, uint32 count) {
  uint32 before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

// Each nibble of `selectors` picks one of eight bytes, or, with its top bit set, that byte's sign.
DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// A barrier for the block's first kThreads threads alone.
template <int kThreads>
DEVICE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// Tiny results become zero, which saves the scaling that exp2f does around this instruction.
DEVICE float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

// ---- Programmatic dependent launch (PDL). Before sm_90 kernels never overlap.

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Copies of 16 bytes a thread from global to shared memory

// No L2 policy here: given one, ptxas 13.0 can emit a copy that names registers it never set.
DEVICE void copy_async(uint32 shared, const void* global, bool enabled) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0;"
      "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(shared),
      "l"(global), "r"(uint32(enabled))
      : "memory");
}

DEVICE void copy_async_or_zero(void* shared, const void* global, bool enabled) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(enabled ? 16 : 0)
               : "memory");
}

// Predicated, where `if` would branch and so keep a run of stores from overlapping.
DEVICE void store_if(bool enabled, void* global, uint32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(global),
               "r"(value), "r"(uint32(enabled)));
}

DEVICE void store_if(bool enabled, void* global, uint16 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }" ::"l"(global),
               "h"(value), "r"(uint32(enabled)));
}

DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeftPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeftPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
DEVICE void load_matrices(uint32* fragments, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_transposed_matrices(uint32* fragments, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums [16 x 8] += a [16 x 8] * b [8 x 8], of which only the leading 19 bits count.
DEVICE void mma_tf32(float* sums, const uint32* a, const uint32* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// ---- The activation types. A uint32 holds a pair of values.

struct alignas(16) Octet {
  uint32 pairs[4];
};

#define MMA_M16N8K16(type, sums, a, b)                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

struct Bfloat16 {
  static constexpr bool kIsBfloat = true;

  static DEVICE uint32 multiply(uint32 a, uint32 b) {
    uint32 product;
#if __CUDA_ARCH__ >= 900
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
#endif
    return product;
  }
  static DEVICE uint32 minimum(uint32 a, uint32 b) {
    asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE uint32 round(float low, float high) {
    uint32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE float widen(uint16 value) {
    float wide;
    asm("mov.b32 %0, {%1, %2};" : "=f"(wide) : "h"(uint16(0)), "h"(value));
    return wide;
  }
  static DEVICE void mma(float* sums, const uint32* a, const uint32* b) {
    MMA_M16N8K16("bf16", sums, a, b);
  }
};

struct Float16 {
  static constexpr bool kIsBfloat = false;

  static DEVICE uint32 multiply(uint32 a, uint32 b) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE uint32 minimum(uint32 a, uint32 b) {
    asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static DEVICE uint32 round(float low, float high) {
    uint32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE float widen(uint16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }
  static DEVICE void mma(float* sums, const uint32* a, const uint32* b) {
    MMA_M16N8K16("f16", sums, a, b);
  }
};

template <class Activation>
DEVICE float2 widen_pair(uint32 pair) {
  return {Activation::widen(pair), Activation::widen(pair >> 16)};
}

DEVICE float widen_e4m3(uint16 byte) {
#if __CUDA_ARCH__ >= 890
  uint32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(byte));
  return Float16::widen(pair);
#else
  const uint16 magnitude = byte & 0x7F;
  return 256.f * Float16::widen(magnitude == 0x7F ? 0x7FFF : magnitude << 7 | (byte & 0x80) << 8);
#endif
}

// One half of a pair, twice. Spelled this way, it folds into the multiply that uses it.
DEVICE void split_pair(uint32 pair, uint32& low_twice, uint32& high_twice) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
      : "=r"(low_twice), "=r"(high_twice)
      : "r"(pair));
}

// For normal operands and results, which spares the checks of `/`. Equal ones give exactly 1.
DEVICE float divide_normals(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  const float rough = a * inverse;
  return fmaf(fmaf(-rough, b, a), inverse, rough);
}

// Likewise for sqrtf. Infinity gives NaN.
DEVICE float root_of_normal(float value) {
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  const float rough = value * inverse;
  return fmaf(fmaf(-rough, rough, value), 0.5f * inverse, rough);
}
