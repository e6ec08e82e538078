// Merges what attend_prompt.cu leaves when it splits the keys of a decode step or a tree.
//
// grid.x: query heads.
// grid.y: tokens, of which each sequence has equally many.
#include "attention/merged.cuh"

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize)
    merge_splits(const __grid_constant__ Task task) {
  const int head = blockIdx.x, token = blockIdx.y, sequence = token * task.sequences / gridDim.y;
  const int first_tile = task.starts[task.offsets[sequence]] / kPromptKeys;
  const int tiles = ceil_div(task.lengths[sequence], kPromptKeys) - first_tile;
  const bool is_spare = token >= task.offsets[sequence + 1];
  let_next_kernel_start();  // which then loads its weights while the previous one still runs
  wait_for_previous_kernel();
  if (is_spare) return;
  const Partial* partials = task.partials + (uint64(token) * gridDim.x + head) * task.splits;
  for (int feature = 4 * threadIdx.x; feature < kValueDim; feature += 4 * blockDim.x) {
    Merged merged{feature};
    merged.add_all(partials, min(tiles, task.splits));
    merged.finish(task, token, head);
  }
}
