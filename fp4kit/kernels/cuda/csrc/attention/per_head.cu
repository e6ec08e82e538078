// y [tokens, heads, rows] = x [tokens, heads, COLUMNS] times each head's dense weights, for a few
// tokens. A warp keeps 16 rows in registers, which it loads while the previous kernel still runs.
//
// A lane loads eight neighbouring columns at once. That is not the order of the tensor cores, but
// it is the same in both operands.
//
// grid.x: blocks of rows.
// grid.y: heads.
#include "common/ptx.cuh"

using Activation = ACTIVATION;

constexpr int kLoads = COLUMNS / 32;

struct Heads {
  uint16* data;
  int token_stride, head_stride;

  DEVICE uint16* of(int token) const {
    return data + uint64(token) * token_stride + blockIdx.y * head_stride;
  }
};

struct Task {
  Heads x, y;
  const Octet* weights;  // [heads, rows, COLUMNS]
  int tokens, rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) per_head(const __grid_constant__ Task task) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  const int row = (blockIdx.x * THREADS + threadIdx.x) / kWarpSize * 16 + 2 * g;
  uint32 weights[kLoads][2][4];
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) {
    const uint64 stored = blockIdx.y * task.rows + min(row + i % 2, task.rows - 1);
    const Octet octet = task.weights[stored * (COLUMNS / 8) + i / 2 * 4 + t];
#pragma unroll
    for (int j = 0; j < 4; ++j) weights[i / 2][j / 2][j % 2 * 2 + i % 2] = octet.pairs[j];
  }
  pin(weights);

  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int first = 0; first < task.tokens; first += 8) {
    const Octet* token = reinterpret_cast<const Octet*>(task.x.of(min(first + g, task.tokens - 1)));
    Octet x[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) x[i] = token[i * 4 + t];
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      Activation::mma(sums[i % 2], weights[i / 2][i % 2], x[i / 2].pairs + i % 2 * 2);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = first + 2 * t + i;
      store_if(index < task.tokens && row < task.rows, task.y.of(index) + row,
               Activation::round(sums[0][i] + sums[1][i], sums[0][i + 2] + sums[1][i + 2]));
    }
  }
}
