// Grows a sequence's tree of drafts, likeliest node first, and writes the batch that checks it.
//
// A block takes a sequence, and warp n holds the candidates for node n's children: eight lanes
// those that followed its pair of tokens, eight those that followed its token, and one what
// followed the longest earlier match in the text. The whole block searches the text for that.
#include "drafts/task.cuh"

constexpr int kLongestMatch = 8, kLookupLane = 2 * kFollowers;

struct DraftTask {
  Task task;
  const float* trust;        // in a pair, in a token, and in a match of 1, 2, ... tokens
  const long long* windows;  // [groups]
  long long *tokens, *positions, *starts, *offsets, *lengths, *ancestors;  // the batch
  int groups, nodes, deepest, is_chain;
};

struct Node {
  int recent[kLongestMatch];  // its token, and those before it. They are -1 before the text.
  int parent, depth;
  uint32 ancestors;  // a bit for each, and for itself
  float chance;
};

struct Candidate {
  int token = -1;
  float chance = 0.f;
};

// The length of the longest match, and ~index of its last token. The latest wins among equals.
DEVICE Ranked look_up(const long long* text, int end, const Node& node, Contest& contest) {
  Ranked best = {0, 0};
  for (int i = threadIdx.x; i < end - 1; i += kRankThreads) {
    uint32 length = 0;
    while (length < min(kLongestMatch, i + 1) && text[i - length] == node.recent[length]) ++length;
    if (length && length >= best.value) best = {length, ~uint32(i)};
  }
  return contest.best(best);
}

DEVICE Candidate recall(const DraftTask& draft, const Node& node) {
  const Task& task = draft.task;
  const int kind = lane_index() / kFollowers, before = kind ? -1 : node.recent[1];
  if (kind > 1) return {};
  const int entry = task.entry(blockIdx.x, before, node.recent[0]);
  const int place = entry * kFollowers + lane_index() % kFollowers;
  const Candidate found = {task.followers[place], task.chances[place] * draft.trust[kind]};
  const bool is_known = task.keys[entry] == Task::key(before, node.recent[0]);
  return is_known && (kind || before >= 0) ? found : Candidate{};
}

// The first lane that names a token speaks for all that do.
DEVICE float joint_chance(Candidate mine) {
  const uint32 same = __match_any_sync(~0u, mine.token);
  const int second = __ffs(same >> kFollowers & (1 << kFollowers) - 1) + kFollowers - 1;
  const float single = __shfl_sync(~0u, mine.chance, second);
  const float match = __shfl_sync(~0u, mine.chance, kLookupLane);
  if (mine.token < 0 || lane_index() != __ffs(same) - 1) return 0.f;
  if (lane_index() == kLookupLane) return match;
  const float recalled = second >= kFollowers ? fmaxf(mine.chance, single) : mine.chance;
  return same >> kLookupLane & 1 ? fmaf(recalled, 1.f - match, match) : recalled;
}

DEVICE void write_batch(const DraftTask& draft, const Node& node, int end) {
  const Task& task = draft.task;
  const int sequence = blockIdx.x, row = sequence * task.rows + threadIdx.x;
  const long long past = end - 1 + task.shifts[sequence];
  draft.tokens[row] = node.recent[0], draft.ancestors[row] = node.ancestors;
  draft.positions[row] = end - 1 + task.shifts[task.sequences + sequence] + node.depth;
  for (int group = 0; group < draft.groups; ++group) {
    const long long start = past + node.depth + 1 - draft.windows[group];
    draft.starts[group * task.sequences * task.rows + row] = max(start, 0ll);
  }
  if (threadIdx.x) return;
  draft.lengths[sequence] = past + task.rows, draft.offsets[sequence + 1] = row + task.rows;
  if (sequence == 0) draft.offsets[0] = 0;
}

extern "C" __global__ void __launch_bounds__(kRankThreads)
    draft(const __grid_constant__ DraftTask draft) {
  __shared__ Node nodes[kNodes];
  const Task& task = draft.task;
  const int warp = warp_index();
  wait_for_previous_kernel();
  const long long* text = task.text_of(blockIdx.x);
  const int end = task.ends[blockIdx.x];
  if (threadIdx.x < kNodes) {  // a spare node hangs from nothing, and sees only the root
    Node& node = nodes[threadIdx.x];
    for (int i = 0; i < kLongestMatch; ++i) node.recent[i] = i < end ? text[end - 1 - i] : -1;
    node.parent = -1, node.depth = 0, node.ancestors = 1 | 1u << threadIdx.x, node.chance = 1.f;
  }
  __syncthreads();

  Contest contest;
  Candidate mine;
  for (int newest = 0; newest + 1 < draft.nodes; ++newest) {
    const Node& node = nodes[newest];
    if (draft.is_chain) mine = {};
    if (warp == newest) mine = recall(draft, node);
    const Ranked match = look_up(text, end, node, contest);
    if (warp == newest) {
      if (lane_index() == kLookupLane && match.value) {
        mine = {int(text[~match.index + 1]), draft.trust[1 + match.value]};
      }
      mine.chance = joint_chance(mine) * (node.depth < draft.deepest ? node.chance : 0.f);
    }
    const Ranked best = contest.best({__float_as_uint(fmaxf(mine.chance, 0.f)), threadIdx.x});
    if (best.value == 0) break;
    if (threadIdx.x == best.index) {
      const Node& parent = nodes[warp];
      Node& child = nodes[newest + 1];
      for (int i = 0; i < kLongestMatch; ++i)
        child.recent[i] = i ? parent.recent[i - 1] : mine.token;
      child.parent = warp, child.depth = parent.depth + 1, child.chance = mine.chance;
      child.ancestors |= parent.ancestors, mine = {};
    }
    __syncthreads();
  }

  if (threadIdx.x >= kNodes) return;
  const Node& node = nodes[threadIdx.x];
  Tree& tree = task.tree(blockIdx.x);
  tree.tokens[threadIdx.x] = node.recent[0];
  tree.parents[threadIdx.x] = node.parent, tree.depths[threadIdx.x] = node.depth;
  if (threadIdx.x < task.rows) write_batch(draft, node, end);
}
