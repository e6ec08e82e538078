// The heads' norms and rope in place, for an engine that stores and attends by itself.
//
// grid.x takes the tokens, and the warps along grid.y share out a token's heads.
#include "attention/rope.cuh"

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    rotate_heads(const __grid_constant__ Task task) {
  const int token = blockIdx.x, query_heads = task.kv_heads * GROUP;
  const Rope rope(task, token);

  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int head = blockIdx.y * WARPS + warp_index(); head < query_heads + task.kv_heads;
       head += gridDim.y * WARPS) {
    const int kv_head = head - query_heads;
    uint16* data = kv_head < 0 ? task.query(token, head) : task.keys[token] + kv_head * HEAD_DIM;
    rope.apply(data, kv_head < 0 ? task.query_norm : task.key_norm, data);
  }
}
