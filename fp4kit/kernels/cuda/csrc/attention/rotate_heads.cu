// The heads' norms and rope in place, for an engine that stores and attends by itself.
#include "attention/rope.cuh"

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    rotate_heads(const __grid_constant__ Task task) {
  const int token = blockIdx.x;
  const Rope rope(task, token);
  for_each_new_head(task, [&](int head, int kv_head) {
    uint16* data = kv_head < 0 ? task.query(token, head) : task.keys[token] + kv_head * HEAD_DIM;
    rope.apply(data, kv_head < 0 ? task.query_norm : task.key_norm, data);
  });
}
