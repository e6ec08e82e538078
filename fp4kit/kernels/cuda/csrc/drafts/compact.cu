// Moves the keys and values of a tree's accepted nodes up behind the root's.
//
// grid.x: a thread takes the same 16 bytes of each node, in order, as no node moves back.
// grid.y: sequences.
#include "drafts/task.cuh"

struct CompactTask {
  Task task;
  const long long* lengths;         // [sequences], with the whole tree
  const uint64* pages;              // addresses [most pages, page_stride]
  int page_stride, chunks, planes;  // a token has `chunks` in each plane of each head and layer
};

extern "C" __global__ void __launch_bounds__(THREADS)
    compact(const __grid_constant__ CompactTask compact) {
  const int sequence = blockIdx.y, index = blockIdx.x * THREADS + threadIdx.x;
  const Tree& tree = compact.task.tree(sequence);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= compact.planes * compact.chunks) return;
  const int past = compact.lengths[sequence] - compact.task.rows, count = tree.span[1];
  const auto find = [&](int node) {
    const int key = past + node, row = index / compact.chunks * PAGE_TOKENS + key % PAGE_TOKENS;
    const uint64 page = compact.pages[key / PAGE_TOKENS * compact.page_stride + sequence];
    return reinterpret_cast<uint4*>(page) + row * compact.chunks + index % compact.chunks;
  };
  for (int depth = 1; depth < count; ++depth) {
    if (const int node = tree.path[depth]; node != depth) *find(depth) = *find(node);
  }
}
