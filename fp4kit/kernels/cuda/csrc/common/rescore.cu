// Scores the candidates by their dense rows. A warp looks at 32 rows, and takes its candidates in
// turn. Likely tokens lie close together, so its rows are runs of four from all over the head.
//
// grid.y: tokens.
#include "common/shortlist.cuh"

constexpr int kRun = 4, kInFlight = 16;

DEVICE float multiply(const Octet* x, const Octet* row, int octets) {
  float sum = 0.f;
  for (int first = lane_index(); first < octets; first += kInFlight * kWarpSize) {
    Octet weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) weights[i] = row[min(first + i * kWarpSize, octets - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Octet values = x[min(first + i * kWarpSize, octets - 1)];
      float part = 0.f;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 a = widen_pair<Activation>(values.pairs[pair]);
        const float2 b = widen_pair<Activation>(weights[i].pairs[pair]);
        part = fmaf(a.x, b.x, fmaf(a.y, b.y, part));
      }
      sum += first + i * kWarpSize < octets ? part : 0.f;
    }
  }
  return sum_over_lanes<1, kWarpSize>(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) rescore(const Task task) {
  const int warps = gridDim.x * THREADS / kWarpSize;
  const int warp = blockIdx.x * THREADS / kWarpSize + warp_index();
  const int mine = (lane_index() / kRun * warps + warp) * kRun + lane_index() % kRun;
  const uint64 token = blockIdx.y;
  const bool exists = mine < task.vocabulary;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const bool is_listed =
      exists && sortable(task.rough_score(token, mine)) >= task.thresholds[token];
  float score = -kInfinity;
  for (uint32 lanes = __ballot_sync(~0u, is_listed); lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    const uint64 row = __shfl_sync(~0u, mine, lane);
    float sum =
        multiply(task.x + token * task.octets, task.weight + row * task.octets, task.octets);
    sum += task.bias ? Activation::widen(task.bias[row]) : 0.f;
    // Rounded as the dense head's are, so that both see the same ties.
    if (lane == lane_index()) score = Activation::widen(Activation::round(sum, 0.f));
  }
  if (exists) task.scores[token * task.vocabulary + mine] = score;
}
