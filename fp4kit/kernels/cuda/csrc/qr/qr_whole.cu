// The whole of geqrf, for matrices that are one panel of one block. Launches would take most of
// their time, so this goes from the input to the result through registers alone.
#include "qr/panel.cuh"

struct Task {
  Input source;
  float* target;  // [batch, columns, rows]
  float* taus;    // [batch, columns]
};

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, 16 / WARPS)
    qr_whole(const Task task) {
  __shared__ Shared shared;
  __shared__ __align__(16) Reflectors unused;
  __shared__ uint32 largest[kPanel];
  const int rows = task.source.rows, columns = task.source.columns;
  const int first_row = warp_index() * WARP_ROWS;
  Factoring factoring;
  const auto for_each_entry = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kOctets * kLaneRows; ++i) {
      const int octet = i / kLaneRows, place = i % kLaneRows;
      body(factoring.slab.a[octet][place], first_row + Slab::row(place), Slab::column(octet));
    }
  };
  if (threadIdx.x < kPanel) largest[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  for_each_entry(
      [&](float& entry, int row, int column) { entry = task.source.at_or_zero(row, column); });
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    float mine = 0.f;
#pragma unroll
    for (const float entry : factoring.slab.a[octet]) mine = fmaxf(mine, fabsf(entry));
    atomicMax(&largest[Slab::column(octet)], __float_as_uint(mine));
  }
  __syncthreads();
  for_each_entry([&](float& entry, int, int column) { entry *= Scaling(largest[column]).factor; });

  const float tau = factor_panel(factoring, columns, first_row == 0, unused, {}, shared);
  const uint64 first_column = uint64(blockIdx.y) * columns;
  if (threadIdx.x < columns) task.taus[first_column + threadIdx.x] = tau;
  for_each_entry([&](float entry, int row, int column) {
    const float undone = entry * Scaling(largest[column]).inverse;
    if (row < rows && column < columns) {
      task.target[(first_column + column) * rows + row] = row <= column ? undone : entry;
    }
  });
}
