// Rounds activations to FP4, bit for bit as formats/activations.py does, and writes code * scale as
// bf16, which holds that exactly. A thread takes eight values. The blocks are small, so as to fit
// between two GEMMs, and each finds its token's largest value for itself.
#include "gemm/dequantize.cuh"
#include "gemm/largest.cuh"

using Activation = ACTIVATION;

constexpr bool kIsNvfp4 = FORMAT::kBlocksPerPiece == 4;
constexpr int kLanesPerBlock = kChunksPerRow / FORMAT::kBlocksPerPiece;
constexpr uint32 kExponent = 0x7F800000;
constexpr float kLargestCode = 6.f, kLargestScale = 448.f;

struct Task {
  const Octet* x;              // [tokens, octets]
  const float* global_scales;  // NVFP4's, or null for each token's own
  Octet* values;               // [tokens, padded_octets]
  float* multipliers;          // [tokens], NVFP4 only
  int octets, padded_octets, scale_stride;
};

DEVICE float clamp(float value, float limit) { return fminf(fmaxf(value, -limit), limit); }

// Division of 16-bit values by one number, correctly rounded up to the largest code.
struct Divisor {
  float value, reciprocal;

  DEVICE Divisor(float value) : value(value), reciprocal(1.f / value) {}

  // Whether the remainders stay clear of underflow and overflow.
  DEVICE bool is_moderate() const { return value > 0x1p-60f && value < 0x1p60f; }

  DEVICE float into(float dividend) const {
    dividend = clamp(dividend, kLargestCode * value);
    const float quotient = dividend * reciprocal;
    return fmaf(fmaf(-quotient, value, dividend), reciprocal, quotient);
  }
};

// To kBits of mantissa, ties to even, with subnormals under `least_normal`: the sum drops the rest.
template <int kBits>
DEVICE float round_to(float value, float least_normal) {
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & kExponent), least_normal);
  const float offset = binade * (1.5f * (1 << (23 - kBits)));
  return __fsub_rn(__fadd_rn(value, offset), offset);
}

DEVICE Octet round_octet(const Octet& octet, float multiplier) {
  uint32 largest = larger_half(largest_pair(octet));
#pragma unroll
  for (int bit = 1; bit < kLanesPerBlock; bit *= 2)
    largest = max(largest, __shfl_xor_sync(~0u, largest, bit));
  float scale, divisor = 1.f, reciprocal = 1.f;
  if constexpr (kIsNvfp4) {
    const float wanted = __uint_as_float(largest) / kLargestCode / multiplier;
    scale = round_to<3>(wanted > kLargestScale ? kLargestScale : wanted, 1.f / 64);
    if (scale != 0.f) divisor = scale * multiplier;
  } else {
    const int byte = max(int((largest + (1 << 21)) >> 23) - 2, 0);
    scale = __int_as_float(max(byte << 23, 1 << 22));
    reciprocal = __int_as_float((254 - byte) << 23);
  }
  if (largest >= kExponent) scale = __int_as_float(0x7FC00000);

  const auto round = [&](auto divide) {
    const auto one = [&](float value) { return round_to<1>(divide(value), 1.f) * scale; };
    Octet rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = widen_pair<Activation>(octet.pairs[i]);
      rounded.pairs[i] = Bfloat16::round(one(pair.x), one(pair.y));
    }
    return rounded;
  };
  if constexpr (!kIsNvfp4) {
    return round([&](float value) { return clamp(value * reciprocal, kLargestCode); });
  }
  const Divisor shared(divisor);
  if (shared.is_moderate()) return round([&](float value) { return shared.into(value); });
  return round([&](float value) { return clamp(value / divisor, kLargestCode); });
}

// Puts the token's largest value on the largest code and scale.
DEVICE float own_global_scale(const Octet* token, int octets) {
  uint32 pair = 0;
#pragma unroll 1
  for (int start = 0; start < octets; start += IN_FLIGHT * THREADS) {
    // All loads before any use, so that their latency counts once.
    Octet loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      loaded[i] = token[min(start + i * THREADS + threadIdx.x, octets - 1)];
    }
#pragma unroll
    for (const Octet& octet : loaded) pair = __vmaxu2(pair, largest_pair(octet));
  }
  return multiplier_of_token(pair, kLargestCode * kLargestScale);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) round_activations(const Task task) {
  const uint64 token = blockIdx.x;
  const int index = blockIdx.y * THREADS + threadIdx.x;
  const Octet* x = task.x + token * task.octets;
  // Before the wait, so that the GEMM loads its weights as early as it would without us.
  let_next_kernel_start();
  wait_for_previous_kernel();
  // Threads past the end repeat the last values: zeros would take the division's slow path.
  const Octet octet = x[min(index, task.octets - 1)];

  float multiplier = 1.f;
  if constexpr (kIsNvfp4) {
    multiplier = task.global_scales ? task.global_scales[token * task.scale_stride]
                                    : own_global_scale(x, task.octets);
    if (index == 0) task.multipliers[token] = multiplier;
  }
  const Octet rounded = round_octet(octet, multiplier);
  if (index >= task.padded_octets) return;
  task.values[token * task.padded_octets + index] = index < task.octets ? rounded : Octet{};
}
