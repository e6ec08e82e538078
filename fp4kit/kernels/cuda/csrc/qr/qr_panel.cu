// Factors one panel of each matrix, in the working layout. panel.cuh says how.
#include "qr/panel.cuh"

struct Task {
  Matrices matrices;
  Reflectors* reflectors;  // [batch, panels]
  float* taus;             // [batch, columns]
  uint64* letters;
  int first, columns, most_blocks;
};

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, 16 / WARPS)
    qr_panel(const Task task) {
  __shared__ Shared shared;
  const int lane = lane_index(),
            first_row = task.first + (blockIdx.x * WARPS + warp_index()) * WARP_ROWS;
  const int rows = task.matrices.rows - first_row, steps = min(task.columns - task.first, kPanel);
  const bool has_diagonal = first_row == task.first;
  const auto stored = [&](int octet, int i) -> float4& {
    return quad_at(task.matrices.column(task.first + Slab::column(octet)) + first_row +
                   Slab::row(i));
  };
  Reflectors& reflectors =
      task.reflectors[(uint64(blockIdx.y) * task.matrices.columns + task.first) / kPanel];
#if CLUSTER > 1
  if (threadIdx.x == 0) {
    shared.delivered[0].init(1), shared.delivered[1].init(1);
    publish_barriers();
  }
  __syncwarp();
  sync_cluster();
#endif
  wait_for_previous_kernel();
  let_next_kernel_start();

  Factoring factoring;
  auto& a = factoring.slab.a;
  Slab::for_each_quad(rows, [&](int octet, int i) {
    const auto [x, y, z, w] = stored(octet, i);
    a[octet][i] = x, a[octet][i + 1] = y, a[octet][i + 2] = z, a[octet][i + 3] = w;
  });
  const Post post{task.letters, task.most_blocks, task.first};
  const float tau = factor_panel(factoring, steps, has_diagonal, reflectors, post, shared);
  if (has_diagonal && lane < steps) {
    task.taus[uint64(blockIdx.y) * task.columns + task.first + lane] = tau;
  }
  Slab::for_each_quad(rows, [&](int octet, int i) {
    stored(octet, i) = {a[octet][i], a[octet][i + 1], a[octet][i + 2], a[octet][i + 3]};
  });
}
