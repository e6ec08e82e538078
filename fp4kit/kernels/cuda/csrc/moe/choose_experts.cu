// Each token's experts and their weights, for route.cu. A block is one warp, and takes a token.
#include "moe/choice.cuh"

struct Task {
  Choice choice;
  long long* chosen;  // [tokens, TOP_K], best first
  float* weights;     // [tokens, TOP_K]
};

extern "C" __global__ void __launch_bounds__(kWarpSize)
    choose_experts(const __grid_constant__ Task task) {
  Chooser chooser(task.choice);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int expert = chooser.choose(blockIdx.x), pair = blockIdx.x * TOP_K + threadIdx.x;
  const float weight = chooser.weigh(expert);
  if (threadIdx.x < TOP_K) task.chosen[pair] = expert, task.weights[pair] = weight;
}
