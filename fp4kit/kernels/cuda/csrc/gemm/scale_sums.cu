// The epilogue of a product that cuBLAS computed: scale, add the bias, round once. A thread takes
// four columns of every gridDim.y-th token.
#include "common/ptx.cuh"

using Output = OUTPUT;

struct Task {
  const float4* sums;  // [tokens, quads]
  const float* multipliers;
  const uint16* bias;              // may be null
  const float* token_multipliers;  // may be null
  uint16* y;                       // [tokens, stride]
  int tokens, rows, quads, stride;
  float correction;
};

extern "C" __global__ void __launch_bounds__(THREADS) scale_sums(const Task task) {
  const int quad = blockIdx.x * THREADS + threadIdx.x, count = task.rows - 4 * quad;
  if (count <= 0) return;
  float multipliers[4], bias[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = 4 * quad + min(i, count - 1);
    multipliers[i] = task.multipliers[row];
    bias[i] = task.bias ? Output::widen(task.bias[row]) : 0.f;
  }
#pragma unroll 4
  for (int token = blockIdx.y; token < task.tokens; token += gridDim.y) {
    const float4 sums = __ldg(task.sums + uint64(token) * task.quads + quad);
    const float factor = task.token_multipliers ? __ldg(task.token_multipliers + token) : 1.f;
    const auto scale = [&](float sum, int i) {
      return fmaf(sum * task.correction * factor, multipliers[i], bias[i]);
    };
    const uint32 pairs[] = {Output::round(scale(sums.x, 0), scale(sums.y, 1)),
                            Output::round(scale(sums.z, 2), scale(sums.w, 3))};
    uint16* y = task.y + uint64(token) * task.stride + 4 * quad;
    if constexpr (WHOLE_QUADS) {
      *reinterpret_cast<uint2*>(y) = {pairs[0], pairs[1]};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) store_if(i < count, y + i, uint16(pairs[i / 2] >> i % 2 * 16));
    }
  }
}
