// Scales the columns, and copies them into the working layout. A block takes a panel, a lane a
// column.
#include "qr/qr.cuh"

constexpr int kMostWarps = 8;

struct Task {
  Matrices target;
  Input source;
  float* scales;  // [batch, padded columns]: what undoes the scaling
};

extern "C" __global__ void qr_load(const Task task) {
  __shared__ uint32 largest[kPanel];
  __shared__ float tiles[kMostWarps][kPanel][kPanel + 1];
  const int lane = lane_index(), column = blockIdx.x * kPanel + lane;
  const auto for_each_run = [&](auto body) {
    for (int first = threadIdx.x - lane; first < task.target.rows; first += blockDim.x) {
      float run[kPanel];
#pragma unroll
      for (int i = 0; i < kPanel; ++i) run[i] = task.source.at_or_zero(first + i, column);
      body(first, run);
    }
  };
  if (threadIdx.x < kPanel) largest[lane] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  float mine = 0.f;
  for_each_run([&](int, const float (&run)[kPanel]) {
#pragma unroll
    for (const float value : run) mine = fmaxf(mine, fabsf(value));
  });
  atomicMax(&largest[lane], __float_as_uint(mine));
  __syncthreads();

  const Scaling scaling(largest[lane]);
  if (threadIdx.x < kPanel) {
    task.scales[uint64(blockIdx.y) * task.target.columns + column] = scaling.inverse;
  }
  for_each_run([&](int first, const float (&run)[kPanel]) {
    auto& tile = tiles[threadIdx.x / kWarpSize];
#pragma unroll
    for (int i = 0; i < kPanel; ++i) tile[lane][i] = run[i] * scaling.factor;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPanel; ++i)
      task.target.column(blockIdx.x * kPanel + i)[first + lane] = tile[i][lane];
    __syncwarp();
  });
}
