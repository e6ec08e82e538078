// The gated RMS norm behind recur.cu, in place. A warp takes one token's share of a norm: a value
// head for the delta rule, and a key head's group of them for Mamba-2.
//
// grid.x: tokens.
// grid.y: shares.
#include "recurrent/task.cuh"

constexpr int kSize = DELTA ? VALUE_DIM : GROUP * VALUE_DIM, kTurns = ceil_div(kSize, kWarpSize);

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_norm(const __grid_constant__ Task task) {
  const uint64 token = blockIdx.x;
  const int width = task.value_heads * VALUE_DIM;
  const int first = (blockIdx.y * THREADS + threadIdx.x) / kWarpSize * kSize;
  if (first >= width) return wait_for_previous_kernel();
  const auto feature = [](int turn) { return min(turn * kWarpSize + lane_index(), kSize - 1); };
  const auto has = [](int turn) { return turn * kWarpSize + lane_index() < kSize; };
  const bool is_spare = token >= task.offsets[task.sequences];
  float weights[kTurns], values[kTurns], squares = 0.f;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    weights[turn] = task.norm_weight.at<Activation>((DELTA ? 0 : first) + feature(turn));
  }
  const uint16* gates =
      task.x + token * task.width + task.gates.of_value_head(first / VALUE_DIM, VALUE_DIM, 0);
  uint16* y = task.y + token * width + first;

  let_next_kernel_start();  // which then loads its weights while the previous one still runs
  wait_for_previous_kernel();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const float gate = Activation::widen(gates[feature(turn)]);
    const float value = Activation::widen(y[feature(turn)]);
    values[turn] = value * gate * sigmoid(gate);
    if (has(turn)) squares += DELTA ? value * value : values[turn] * values[turn];
  }
  const float factor = rsqrtf(sum_over_lanes<1, kWarpSize>(squares) / kSize + task.epsilon);
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const float result = is_spare ? 0.f : values[turn] * factor * weights[turn];
    if (has(turn)) y[feature(turn)] = Activation::round(result, 0.f);
  }
}
