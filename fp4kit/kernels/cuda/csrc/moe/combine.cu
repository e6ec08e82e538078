// Each token's weighted sum over its experts' results: in float32, in a fixed order, rounded once.
// A thread takes eight columns of one token.
#include "moe/routing.cuh"
#include "moe/sum.cuh"

using Activation = ACTIVATION;

struct alignas(16) Chunk {
  uint16 values[8];
};

struct Task {
  const Chunk* y;        // [pairs, chunks]
  const int* positions;  // [tokens, top_k]
  const void* weights;   // [tokens, top_k], float32 if WIDE_WEIGHTS
  Sum sum;
  int top_k, chunks;
};

DEVICE float weight_of(const Task& task, int pair) {
  if constexpr (WIDE_WEIGHTS) return static_cast<const float*>(task.weights)[pair];
  return Activation::widen(static_cast<const uint16*>(task.weights)[pair]);
}

extern "C" __global__ void __launch_bounds__(THREADS) combine(const Task task) {
  const int token = blockIdx.x, chunk = blockIdx.y * THREADS + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (chunk >= task.chunks) return;

  Summand<Activation> summands[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    summands[i] = {task.sum, uint64(token), 4 * task.chunks, 4 * chunk + i};
  float sums[8] = {};
  // Without branches, so that the loads of several experts are in flight together.
#pragma unroll 4
  for (int pair = token * task.top_k; pair < (token + 1) * task.top_k; ++pair) {
    const int position = task.positions[pair];
    const float weight = weight_of(task, pair);
    const float if_absent = position == kInvalid ? __int_as_float(0x7FC00000) : 0.f;
    const Chunk part = task.y[uint64(max(position, 0)) * task.chunks + chunk];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[i] += position >= 0 ? weight * Activation::widen(part.values[i]) : if_absent;
    }
  }
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) squares += summands[i].finish(task.sum, sums[2 * i], sums[2 * i + 1]);
  if (task.sum.sums) return;
  squares += __shfl_xor_sync(3u << (lane_index() & ~1), squares, 1);
  if (chunk % 2 == 0) summands[0].store_squares(task.sum, squares);
}
