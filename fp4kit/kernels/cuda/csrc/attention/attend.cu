// One new token's attention: the heads' norms, rope, the write to the cache, and the softmax.
//
// Token i belongs to sequence i. A block takes one sequence and up to eight query heads that share
// their keys. The keys are cut into tiles of 16, which are dealt to the warps of the blocks along
// grid.x (split-K). Each warp keeps a running softmax. The warps' results are merged in shared
// memory, and the blocks' by whichever ends last, both in a fixed order.
#include "attention/merged.cuh"
#include "attention/rope.cuh"
#include "attention/softmax.cuh"

// `place` is the new key's in the cache.
DEVICE void prepare_token(const Task& task, const Work& work, const Rope& rope, uint16* place,
                          Shared& shared) {
  const bool stores = blockIdx.x == 0 && blockIdx.y % kHeadBlocks == 0;
  for (int head = warp_index(); head < work.heads + 2; head += WARPS) {
    if (head < work.heads) {
      rope.apply(task.query(work.sequence, work.first_head + head), task.query_norm,
                 shared.queries[head]);
    } else if (head == work.heads) {
      rope.apply(task.keys[work.sequence] + work.kv_head * HEAD_DIM, task.key_norm, shared.key);
      __syncwarp();
      if (stores) Value(shared.key).store(place);
    } else {
      Value value(task.values[work.sequence] + work.kv_head * HEAD_DIM);
      value.normalize(task.value_epsilon);
      value.store(shared.value);
      if (stores) value.store(place + kToValues);
    }
  }
}

DEVICE void merge(const Task& task, const Work& work, const Shared& shared) {
  const uint64 first_head = uint64(work.sequence) * task.kv_heads * GROUP + work.first_head;
  const auto for_each_quad = [&](auto body) {
    for (int i = threadIdx.x * 4; i < work.heads * HEAD_DIM; i += WARPS * kWarpSize * 4) {
      body(i / HEAD_DIM, Merged{i % HEAD_DIM});
    }
  };
  for_each_quad([&](int head, Merged merged) {
    merged.add<WARPS>(WARPS, [&](int warp) -> auto& { return shared.warps[warp].partials[head]; });
    if (work.splits == 1) return merged.finish(task, work.sequence, work.first_head + head);
    merged.store(task.partials[(first_head + head) * gridDim.x + blockIdx.x]);
  });
  if (work.splits == 1) return;

  __syncthreads();
  uint32* arrivals = &task.arrivals[work.sequence * gridDim.y + blockIdx.y];
  if (!__syncthreads_or(threadIdx.x == 0 && is_last_to_arrive(arrivals, work.splits))) return;
  for_each_quad([&](int head, Merged merged) {
    merged.add_all(&task.partials[(first_head + head) * gridDim.x], work.splits);
    merged.finish(task, work.sequence, work.first_head + head);
  });
}

DEVICE void clear_empty_slot(const Task& task, const Work& work) {
  wait_for_previous_kernel();
  uint16* heads = task.result(work.sequence, work.first_head);
  for (int i = threadIdx.x; i < work.heads * HEAD_DIM; i += WARPS * kWarpSize) heads[i] = 0;
}

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, 2)
    attend(const __grid_constant__ Task task) {
  extern __shared__ __align__(16) uint8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // Only qkv comes from the previous kernel, so the cache loads while that still runs.
  const Work work(task);
  if (blockIdx.x >= work.splits) return;
  if (work.newest < 0) return clear_empty_slot(task, work);
  const Reader reader{task, work};
  auto& mine = shared.warps[warp_index()];
  const int stride = work.splits * WARPS;
  int tile = work.first_tile + blockIdx.x * WARPS + warp_index();
  const uint16 *first = reader.find(tile), *next = reader.find(tile + stride);
  const uint16* third = reader.find(tile + 2 * stride);
  uint16* place = task.key(work.sequence, work.kv_head, work.newest);
  reader.load(mine.keys, first, 0, tile);
  reader.load(mine.values, first, kToValues, tile);
  reader.prefetch(next, tile + stride), reader.prefetch(third, tile + 2 * stride);
  const Rope rope(task, work.sequence);

  wait_for_previous_kernel();
  let_next_kernel_start();
  prepare_token(task, work, rope, place, shared);
  __syncthreads();

  Softmax softmax;
  for (; tile <= work.last_tile; tile += stride) {
    reader.receive(mine.keys, shared.key, tile);
    const uint32 visible = reader.visible(tile, work.newest + 1);
    softmax.score(shared.queries, mine.keys, visible, task);
    __syncwarp();
    reader.load(mine.keys, next, 0, tile + stride);
    reader.receive(mine.values, shared.value, tile);
    softmax.accumulate(mine.values);
    __syncwarp();
    reader.load(mine.values, next, kToValues, tile + stride);
    next = reader.find(tile + 2 * stride);
  }
  softmax.store(mine.partials);
  __syncthreads();
  merge(task, work, shared);
}
