// The experts' first projection for a few tokens, straight from the router's logits. If GATED, gate
// and up rows alternate. Otherwise it ends in a squared ReLU.
//
// grid.x: tiles.
// grid.y: pairs of a token and the rank of one of its experts.
#include "moe/strip.cuh"

struct Task {
  const uint16* x;  // [tokens, kColumns]
  uint16* y;        // [pairs, outputs]
  Stack stack;
  Choice choice;
  Gate gate;
};

extern "C" __global__ void __launch_bounds__(K_SLICES* kWarpSize)
    experts_up(const __grid_constant__ Task task) {
  extern __shared__ __align__(16) uint8 memory[];
  const int token = blockIdx.y / TOP_K, rank = blockIdx.y % TOP_K;
  Slice slice(*reinterpret_cast<Strip*>(memory), warp_index());
  Chooser chooser(task.choice);

  wait_for_previous_kernel();
  slice.load_token(task.x + token * kColumns);
  slice.load_weights(task.stack, __shfl_sync(~0u, chooser.choose(token, rank + 1), rank));
  // Only now, so that the next kernel's weights queue up behind these.
  let_next_kernel_start();
  const auto [even, odd] = add_up<K_SLICES>(slice.multiply());
  if (threadIdx.x >= kTileRows / 2) return;

  const int pair = (blockIdx.y * gridDim.x + blockIdx.x) * kTileRows / 2 + threadIdx.x;
  if constexpr (GATED) {
    task.y[pair] = Activation::round(task.gate.join(even, odd), 0.f);
  } else {
    reinterpret_cast<uint32*>(task.y)[pair] =
        Activation::round(even < 0.f ? 0.f : even * even, odd < 0.f ? 0.f : odd * odd);
  }
}
