// The experts' second projection for a few tokens, with their weighted sum. A block takes the same
// tile of all of a token's experts.
//
// The router's logits are older than the previous kernel, so the weights load while that still
// runs.
//
// grid.x: tiles.
// grid.y: tokens.
#include "moe/strip.cuh"
#include "moe/sum.cuh"

constexpr int kWarps = TOP_K * K_SLICES;

struct Task {
  const uint16* x;  // [tokens, TOP_K, kColumns]
  Stack stack;
  Choice choice;
  Sum sum;
  long long* chosen;  // [tokens, TOP_K], for whoever watches the step
  float* weights;     // likewise
};

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    experts_down(const __grid_constant__ Task task) {
  extern __shared__ __align__(16) uint8 memory[];
  const int token = blockIdx.y, warp = warp_index(), rank = warp / K_SLICES;
  Slice slice(reinterpret_cast<Strip*>(memory)[rank], warp % K_SLICES);
  Chooser chooser(task.choice);
  const int expert = chooser.choose(token);
  slice.load_weights(task.stack, __shfl_sync(~0u, expert, rank));
  const float weight = chooser.weigh(expert), factor = __shfl_sync(~0u, weight, rank);

  wait_for_previous_kernel();
  let_next_kernel_start();
  slice.load_token(task.x + (token * TOP_K + rank) * kColumns);
  constexpr int kPairs = kTileRows / 2;
  Summand<Activation> summand;
  if (threadIdx.x < kPairs) {
    summand = {task.sum, uint64(token), int(gridDim.x) * kPairs,
               int(blockIdx.x * kPairs + threadIdx.x)};
  }
  if (blockIdx.x == 0 && threadIdx.x < TOP_K) {
    task.chosen[token * TOP_K + threadIdx.x] = expert;
    task.weights[token * TOP_K + threadIdx.x] = weight;
  }
  const float2 result = slice.multiply();
  const auto [even, odd] = add_up<kWarps>({result.x * factor, result.y * factor});
  if (warp > 0) return;
  const float squares =
      sum_over_lanes<1, kPairs>(threadIdx.x < kPairs ? summand.finish(task.sum, even, odd) : 0.f);
  if (threadIdx.x == 0) summand.store_squares(task.sum, squares);
}
