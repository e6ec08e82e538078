// How a block of 1024 threads finds the largest of many values, without a sort.
#pragma once

#include "common/ptx.cuh"

constexpr int kRankThreads = kWarpSize * kWarpSize;

struct Ranked {
  uint32 value, index;
};

// The largest value, and among its equals the least index.
DEVICE Ranked best_of_warp(Ranked mine) {
  const uint32 value = __reduce_max_sync(~0u, mine.value);
  return {value, __reduce_min_sync(~0u, mine.value == value ? mine.index : ~0u)};
}

// Calls take turns at two buffers, so each needs only one barrier.
class Contest {
 public:
  DEVICE Ranked best(Ranked mine) {
    __shared__ Ranked warps[2][kWarpSize];
    turn_ ^= 1, mine = best_of_warp(mine);
    if (lane_index() == 0) warps[turn_][threadIdx.x / kWarpSize] = mine;
    __syncthreads();
    return best_of_warp(warps[turn_][lane_index()]);
  }

 private:
  int turn_ = 0;
};

// A thread's class is the indices that equal its own modulo 1024. This is its best `sortable`
// score, or 0 if it is empty. The best of the classes stand in for the best of all.
template <class Score>
DEVICE Ranked best_of_class(int count, Score score) {
  constexpr int kInFlight = 16;
  Ranked best = {0, 0};
  for (int first = threadIdx.x; first < count; first += kInFlight * kRankThreads) {
    float scores[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) scores[i] = score(min(first + i * kRankThreads, count - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32 value = sortable(scores[i]), index = first + i * kRankThreads;
      if (index < count && value > best.value) best = {value, index};
    }
  }
  return best;
}
