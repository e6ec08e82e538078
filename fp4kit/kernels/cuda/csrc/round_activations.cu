// Rounds activations to FP4, bit for bit as formats/activations.py does, and writes code * scale as
// bf16, which holds that exactly. A block takes a token, and a thread eight values at a time.
#include "decode.cuh"

using Activation = ACTIVATION;

constexpr bool kIsNvfp4 = FORMAT::kBlocksPerPiece == 4;
constexpr int kLanesPerBlock = kChunksPerRow / FORMAT::kBlocksPerPiece;
constexpr uint32 kExponent = 0x7F800000;

// Mirrored in activations.py.
struct Task {
  const Octet* x;              // [tokens, octets]
  const float* global_scales;  // NVFP4's, or null for each token's own
  Octet* values;               // [tokens, padded_octets]
  float* multipliers;          // [tokens], NVFP4 only
  int octets, padded_octets, scale_stride;
};

// As bits, because they keep a NaN where fmaxf would drop it.
DEVICE uint32 largest_magnitude(const Octet& octet) {
  uint32 largest = 0;
#pragma unroll
  for (const uint32 pair : octet.pairs)
    largest = max(largest, max(pair & 0x7FFF, pair >> 16 & 0x7FFF));
  return __float_as_uint(Activation::widen(largest));
}

// To kBits of mantissa, ties to even, with subnormals under `least_normal`: the sum drops the rest.
template <int kBits>
DEVICE float round_to(float value, float least_normal) {
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & kExponent), least_normal);
  const float offset = binade * (1.5f * (1 << (23 - kBits)));
  return __fsub_rn(__fadd_rn(value, offset), offset);
}

DEVICE Octet round_octet(const Octet& octet, float multiplier) {
  uint32 largest = largest_magnitude(octet);
#pragma unroll
  for (int bit = 1; bit < kLanesPerBlock; bit *= 2)
    largest = max(largest, __shfl_xor_sync(~0u, largest, bit));
  float scale, divisor = 1.f, reciprocal = 1.f;
  if constexpr (kIsNvfp4) {
    const float wanted = __uint_as_float(largest) / 6.f / multiplier;
    scale = round_to<3>(wanted > 448.f ? 448.f : wanted, 1.f / 64);
    if (scale != 0.f) divisor = scale * multiplier;
  } else {
    const int byte = max(int((largest + (1 << 21)) >> 23) - 2, 0);
    scale = __int_as_float(max(byte << 23, 1 << 22)),
    reciprocal = __int_as_float((254 - byte) << 23);
  }
  if (largest >= kExponent) scale = __int_as_float(0x7FC00000);

  const auto round = [&](float value) {
    value = kIsNvfp4 ? value / divisor : value * reciprocal;
    return round_to<1>(fminf(fmaxf(value, -6.f), 6.f), 1.f) * scale;
  };
  Octet rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen_pair<Activation>(octet.pairs[i]);
    rounded.pairs[i] = Bfloat16::round(round(pair.x), round(pair.y));
  }
  return rounded;
}

extern "C" __global__ void __launch_bounds__(1024) round_activations(const Task task) {
  __shared__ uint32 largest_of_warp[kWarpSize];
  const uint64 token = blockIdx.x;
  const auto load = [&](int i) {
    return i < task.octets ? task.x[token * task.octets + i] : Octet{};
  };
  // Before the wait, so that the GEMM loads its weights as early as it would without us.
  let_next_kernel_start();
  wait_for_previous_kernel();
  Octet octet = load(threadIdx.x);

  float multiplier = 1.f;
  if (kIsNvfp4 && task.global_scales) {
    multiplier = task.global_scales[token * task.scale_stride];
  } else if (kIsNvfp4) {
    uint32 largest = largest_magnitude(octet);
    for (int i = threadIdx.x + blockDim.x; i < task.octets; i += blockDim.x) {
      largest = max(largest, largest_magnitude(load(i)));
    }
    largest = __reduce_max_sync(~0u, largest);
    if (lane_index() == 0) largest_of_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    largest = __reduce_max_sync(~0u, largest_of_warp[lane_index() % (blockDim.x / kWarpSize)]);
    multiplier =
        __uint_as_float(max(__float_as_uint(__uint_as_float(largest) / (6.f * 448.f)), 1u << 23));
  }
  if (kIsNvfp4 && threadIdx.x == 0) task.multipliers[token] = multiplier;

  for (int i = threadIdx.x; i - lane_index() < task.padded_octets; i += blockDim.x) {
    const Octet next = load(i + blockDim.x), rounded = round_octet(octet, multiplier);
    if (i < task.padded_octets) task.values[token * task.padded_octets + i] = rounded;
    octet = next;
  }
}
