// Readies any number of new tokens for attend_prompt.cu: the heads' norms and rope, with the
// queries rotated in place and the keys and values written to the cache.
#include "attention/rope.cuh"

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    store_prompt(const __grid_constant__ Task task) {
  const int token = blockIdx.x;
  uint16* keys = task.new_key(token);
  const Rope rope(task, token);
  for_each_new_head(task, [&](int head, int kv_head) {
    if (!keys) {  // no block of attend_prompt.cu takes a spare token
      if (kv_head < 0) task.clear_result(token, head);
    } else if (kv_head < 0) {
      rope.apply(task.query(token, head), task.query_norm, task.query(token, head));
    } else {
      uint16* key = keys + kv_head * kPlanes * kPlane;
      Value value(task.values[token] + kv_head * HEAD_DIM);
      rope.apply(task.keys[token] + kv_head * HEAD_DIM, task.key_norm, key);
      value.normalize(task.value_epsilon);
      value.store(key + kToValues);
    }
  });
}
