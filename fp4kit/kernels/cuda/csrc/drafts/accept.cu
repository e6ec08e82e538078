// Follows a tree for as long as the token picked at a node is one of its children, and adds the
// picks to the text. Every node also teaches the table what the model expects after it.
//
// A block takes a sequence. Eight threads take each node's pair of tokens, and eight its token.
#include "drafts/task.cuh"

struct AcceptTask {
  Task task;
  const long long* picks;      // [sequences, rows, pick_stride]
  const long long* likeliest;  // [sequences, rows, kFollowers]
  const float* chances;
  int pick_stride;
};

DEVICE void learn(const AcceptTask& accept, int end) {
  __shared__ int entries[2 * kNodes];
  const Task& task = accept.task;
  const Tree& tree = task.tree(blockIdx.x);
  const int lesson = threadIdx.x / kFollowers, node = lesson / 2, place = threadIdx.x % kFollowers;
  const int token = tree.tokens[node], parent = tree.parents[node];
  const int root_before = end > 1 ? task.text_of(blockIdx.x)[end - 2] : -1;
  const int before = lesson % 2 ? -1 : parent >= 0 ? tree.tokens[parent] : root_before;
  bool writes = node < task.rows && (node == 0 || parent >= 0);
  const int entry = task.entry(blockIdx.x, before, token);
  if (place == 0) entries[lesson] = writes ? entry : -1;
  __syncthreads();
  for (int earlier = 0; earlier < lesson; ++earlier) writes &= entries[earlier] != entry;
  if (!writes) return;
  const int source = (blockIdx.x * task.rows + node) * kFollowers + place;
  task.followers[entry * kFollowers + place] = accept.likeliest[source];
  task.chances[entry * kFollowers + place] = accept.chances[source];
  if (place == 0) task.keys[entry] = Task::key(before, token);
}

// By a warp, with a lane for each node.
DEVICE void follow(const AcceptTask& accept, int end) {
  const Task& task = accept.task;
  Tree& tree = task.tree(blockIdx.x);
  const int node = lane_index(), room = *task.limit - end;
  const int token = tree.tokens[node], parent = node < task.rows ? tree.parents[node] : -1;
  const int row = blockIdx.x * task.rows + min(node, task.rows - 1);
  const int pick = accept.picks[row * accept.pick_stride];
  int count = 0;
  for (int at = 0; at >= 0 && count < room; ++count) {
    const int next = __shfl_sync(~0u, pick, at);
    if (node == 0) {
      tree.path[count] = at, tree.picks[count] = next;
      task.text_of(blockIdx.x)[end + count] = max(next, 0);
    }
    at = __ffs(__ballot_sync(~0u, parent == at && token == next)) - 1;
  }
  if (node == 0) tree.span[1] = count, task.ends[blockIdx.x] = end + count;
}

extern "C" __global__ void __launch_bounds__(2 * kNodes * kFollowers)
    accept(const __grid_constant__ AcceptTask accept) {
  wait_for_previous_kernel();
  const int end = accept.task.ends[blockIdx.x];
  learn(accept, end);
  __syncwarp();
  if (threadIdx.x < kWarpSize) follow(accept, end);
}
