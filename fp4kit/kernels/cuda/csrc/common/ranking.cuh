// How a block of 1024 threads finds the largest of many values, without a sort.
#pragma once

#include "common/ptx.cuh"

constexpr int kRankThreads = kWarpSize * kWarpSize;

struct alignas(8) Ranked {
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

// A thread's class is the tokens whose index equals its own modulo 1024. The best of the classes
// stand in for the best of all. rank_classes.cu finds them, as `sortable` scores, or 0 for none.
struct Classes {
  Ranked* best;  // [rows, parts, kRankThreads]
  int parts;

  DEVICE Ranked& of(int row, int part) const {
    return best[(row * parts + part) * kRankThreads + threadIdx.x];
  }

  DEVICE Ranked of(int row) const {
    constexpr int kMostParts = 16;
    Ranked found[kMostParts], most = {0, 0};
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) found[part] = of(row, min(part, parts - 1));
#pragma unroll
    for (const Ranked& each : found) {
      if (each.value > most.value || (each.value == most.value && each.index < most.index))
        most = each;
    }
    return most;
  }
};
