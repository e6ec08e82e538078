// The best score of each class of tokens. One block would take four times as long over a row.
//
// grid.x: parts of the vocabulary.
// grid.y: rows.
#include "common/ranking.cuh"
#include "common/vector.cuh"

struct Task {
  Vector scores;  // [rows, stride]
  Classes classes;
  long long stride;
  int vocabulary;
};

extern "C" __global__ void __launch_bounds__(kRankThreads) rank_classes(const Task task) {
  constexpr int kInFlight = 8;
  const int step = gridDim.x * kRankThreads;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Ranked best = {0, 0};
  for (int first = blockIdx.x * kRankThreads + threadIdx.x; first < task.vocabulary;
       first += kInFlight * step) {
    float scores[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = min(first + i * step, task.vocabulary - 1);
      scores[i] = task.scores.at<ACTIVATION>(blockIdx.y * task.stride + index);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32 value = sortable(scores[i]), index = first + i * step;
      if (index < task.vocabulary && value > best.value) best = {value, index};
    }
  }
  task.classes.of(blockIdx.y, blockIdx.x) = best;
}
