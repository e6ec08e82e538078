// A rough score that at least `wanted` of a token's reach: the best that as many classes do.
// A block takes a token, and finds the threshold bit by bit.
#include "common/shortlist.cuh"

extern "C" __global__ void __launch_bounds__(kRankThreads) find_threshold(const Task task) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32 mine = task.classes.of(blockIdx.x).value;
  uint32 threshold = 0;
  for (uint32 bit = 1u << 31; bit; bit /= 2) {
    if (__syncthreads_count(mine >= (threshold | bit)) >= task.wanted) threshold |= bit;
  }
  if (threadIdx.x == 0) task.thresholds[blockIdx.x] = threshold;
}
