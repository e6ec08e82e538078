// A decode step's attention: the heads' norms, rope, the write to the cache, and the softmax.
//
// Each sequence has NEW_TOKENS: one, or a small tree in which each sees only its ancestors. A block
// takes one sequence and up to eight queries that share their keys. The keys are cut into tiles of
// 16, which are dealt to the warps of the blocks along grid.x (split-K). Each warp keeps a running
// softmax. The warps' results are merged in shared memory, and the blocks' by whichever ends last,
// both in a fixed order.
#include "attention/arrival.cuh"
#include "attention/merged.cuh"
#include "attention/softmax.cuh"

DEVICE void merge(const Task& task, const Work& work, const Shared& shared) {
  const auto partials = [&](int query) {
    const uint64 head = uint64(work.token(query)) * task.kv_heads * GROUP + work.head(query);
    return task.partials + head * gridDim.x;
  };
  const auto for_each_quad = [&](auto body) {
    for (int i = threadIdx.x * 4; i < work.queries * HEAD_DIM; i += WARPS * kWarpSize * 4) {
      body(i / HEAD_DIM, Merged{i % HEAD_DIM});
    }
  };
  for_each_quad([&](int query, Merged merged) {
    merged.add<WARPS>(WARPS, [&](int warp) -> auto& { return shared.warps[warp].partials[query]; });
    if (work.splits == 1) return merged.finish(task, work.token(query), work.head(query));
    merged.store(partials(query)[blockIdx.x]);
  });
  if (work.splits == 1) return;

  __syncthreads();
  uint32* arrivals = &task.arrivals[work.sequence * gridDim.y + blockIdx.y];
  if (!__syncthreads_or(threadIdx.x == 0 && is_last_to_arrive(arrivals, work.splits))) return;
  for_each_quad([&](int query, Merged merged) {
    merged.add_all(partials(query), work.splits);
    merged.finish(task, work.token(query), work.head(query));
  });
}

// The results of the block's queries from `first` on, whose tokens belong to no sequence.
DEVICE void clear_spare_queries(const Task& task, const Work& work, int first) {
  wait_for_previous_kernel();
  const int end = min(NEW_TOKENS * GROUP - work.first_query, kBlockHeads);
  for (int query = first + warp_index(); query < end; query += WARPS) {
    task.clear_result(work.token(query), work.head(query));
  }
}

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, 2)
    attend(const __grid_constant__ Task task) {
  extern __shared__ __align__(16) uint8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // Only qkv comes from the previous kernel, so the cache loads while that still runs.
  const Work work(task);
  if (blockIdx.x >= work.splits) return;
  if (work.newest < 0 || work.queries <= 0) return clear_spare_queries(task, work, 0);
  const Reader reader{task, work};
  auto& mine = shared.warps[warp_index()];
  const int stride = work.splits * WARPS;
  int tile = work.first_tile + blockIdx.x * WARPS + warp_index();
  const uint16 *first = reader.find(tile), *next = reader.find(tile + stride);
  const uint16* third = reader.find(tile + 2 * stride);
  reader.load(mine.keys, first, 0, tile);
  reader.load(mine.values, first, kToValues, tile);
  reader.prefetch(next, tile + stride), reader.prefetch(third, tile + 2 * stride);
  const Arrival arrival(task, work);
  const Sight sight(task, work);

  wait_for_previous_kernel();
  let_next_kernel_start();
  arrival.prepare(task, work, shared);
  __syncthreads();

  Softmax softmax;
  for (; tile <= work.last_tile; tile += stride) {
    reader.receive(mine.keys, shared.keys, tile);
    softmax.score(shared.queries, mine.keys, sight.of(tile), task);
    __syncwarp();
    reader.load(mine.keys, next, 0, tile + stride);
    reader.receive(mine.values, shared.values, tile);
    softmax.accumulate(mine.values);
    __syncwarp();
    reader.load(mine.values, next, kToValues, tile + stride);
    next = reader.find(tile + 2 * stride);
  }
  softmax.store(mine.partials);
  __syncthreads();
  merge(task, work, shared);
  if constexpr (kIsTree) clear_spare_queries(task, work, work.queries);
}
