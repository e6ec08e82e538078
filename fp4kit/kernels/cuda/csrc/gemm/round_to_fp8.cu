// Rounds activations to E4M3 under a scale for each token, bit for bit as formats/activations.py
// does. A block takes a token, and a thread keeps TURNS runs of 16 values in registers. Each run is
// stored in the order in which the weights decode:
//
//     0 1 8 9   2 3 10 11   4 5 12 13   6 7 14 15
#include "common/ptx_fp8.cuh"
#include "gemm/largest.cuh"

constexpr float kLargestValue = 448.f;

struct Task {
  const Octet* x;      // [tokens, 2 * runs]
  uint4* values;       // [tokens, padded_runs]
  float* multipliers;  // [tokens]
  int runs, padded_runs;
};

extern "C" __global__ void __launch_bounds__(THREADS) round_to_fp8(const Task task) {
  const uint64 token = blockIdx.x;
  // Before the wait, so that the GEMM loads its weights as early as it would without us.
  let_next_kernel_start();
  wait_for_previous_kernel();
  Octet runs[TURNS][2] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int run = turn * THREADS + threadIdx.x;
    const Octet* x = task.x + 2 * (token * task.runs + run);
    if (run < task.runs) runs[turn][0] = x[0], runs[turn][1] = x[1];
  }
  uint32 pair = 0;
#pragma unroll
  for (int i = 0; i < 2 * TURNS; ++i) pair = __vmaxu2(pair, largest_pair(runs[i / 2][i % 2]));
  const float multiplier = multiplier_of_token(pair, kLargestValue), inverse = 1.f / multiplier;
  if (threadIdx.x == 0) task.multipliers[token] = multiplier;

#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const auto scaled = [&](int half, int i) {
      const float2 values = widen_pair<ACTIVATION>(runs[turn][half].pairs[i]);
      return float2{values.x * inverse, values.y * inverse};
    };
    const auto four = [&](int i) { return Float8E4m3::round(scaled(0, i), scaled(1, i)); };
    const int run = turn * THREADS + threadIdx.x;
    if (run >= task.padded_runs) break;
    task.values[token * task.padded_runs + run] = {four(0), four(1), four(2), four(3)};
  }
}
