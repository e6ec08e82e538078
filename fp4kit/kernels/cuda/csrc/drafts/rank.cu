// Each row's likeliest tokens, and their shares of the probability that those have together.
// A block takes a row. The first token is exact, and the rest are the best of other classes.
#include "drafts/task.cuh"

struct RankTask {
  Classes classes;
  long long* tokens;  // [rows, kFollowers]: all -1 if the best score is not finite
  float* chances;
  float sharpness;  // one over a temperature
};

extern "C" __global__ void __launch_bounds__(kRankThreads) rank(const RankTask task) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Ranked mine = task.classes.of(blockIdx.x), kept = {0, 0};
  Contest contest;
  for (int place = 0; place < kFollowers; ++place) {
    const Ranked best = contest.best(mine);
    if (threadIdx.x == place) kept = best;
    if (mine.index == best.index) mine.value = 0;
  }
  if (threadIdx.x >= kWarpSize) return;
  const float score = kept.value ? from_sortable(kept.value) : -kInfinity;
  const float largest = __shfl_sync(~0u, score, 0);
  const float mass = __expf((score - largest) * task.sharpness);
  const float total = sum_over_lanes<1, kFollowers>(mass);
  if (threadIdx.x >= kFollowers) return;
  const bool is_sound = fabsf(largest) < kInfinity && score > -kInfinity;
  task.tokens[blockIdx.x * kFollowers + threadIdx.x] = is_sound ? int(kept.index) : -1;
  task.chances[blockIdx.x * kFollowers + threadIdx.x] = is_sound ? mass / total : 0.f;
}
