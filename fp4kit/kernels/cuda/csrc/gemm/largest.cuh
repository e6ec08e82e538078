// The largest magnitude among a token's activations, for the kernels that round them.
#pragma once

#include "common/ptx.cuh"

// As bits, because they keep a NaN where fmaxf would drop it.
DEVICE uint32 largest_pair(const Octet& octet) {
  const auto size = [&](int i) { return octet.pairs[i] & 0x7FFF7FFF; };
  return __vmaxu2(__vmaxu2(size(0), size(1)), __vmaxu2(size(2), size(3)));
}

DEVICE uint32 larger_half(uint32 pair) {
  return __float_as_uint(ACTIVATION::widen(max(pair & 0xFFFF, pair >> 16)));
}

// Puts the largest of the whole block's pairs on `limit`.
DEVICE float multiplier_of_token(uint32 pair, float limit) {
  __shared__ uint32 of_warp[THREADS / kWarpSize];
  uint32 largest = __reduce_max_sync(~0u, larger_half(pair));
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  for (const uint32 each : of_warp) largest = max(largest, each);
  return __uint_as_float(max(__float_as_uint(__uint_as_float(largest) / limit), 1u << 23));
}
