// Causal attention of any number of new tokens over the paged cache, as in FlashAttention-2.
//
// A row is one query head of one token, and the GROUP rows of a token follow each other. A block
// takes kRows rows of one sequence and kv head, 16 to a warp, and walks over the keys in tiles.
// It loads a tile's values while it scores the keys, and the next keys while it sums the values.
//
// The sums of a wide head do not fit the registers, so a block takes SLICE_VALUES of them. Such
// heads also decode here. With SPLIT, blocks take turns at the tiles, for merge_splits.cu.
//
// With TREE, a sequence's new tokens are a tree of at most 32, and each sees only its ancestors.
//
// grid.x: kv heads, times slices of the values.
// grid.y: blocks of rows, last first, as those have the most keys.
// grid.z: splits.
#include "attention/task.cuh"

constexpr int kRows = 16 * WARPS;
constexpr int kTileKeys = kPromptKeys;
constexpr int kSlices = kValueDim / SLICE_VALUES, kValueSteps = SLICE_VALUES / 16;

using ValueRow = uint16[SLICE_VALUES + 8];

DEVICE int kv_head() { return blockIdx.x / kSlices; }
DEVICE int first_value() { return blockIdx.x % kSlices * SLICE_VALUES; }

struct Work {
  int sequence, first_token, past;
  int first_row, rows;  // of the sequence's

  DEVICE Work(const Task& task) {
    // This leaves each sequence enough blocks, with no sum over those before it.
    const auto first_block = [&](int i) { return int(task.offsets[i]) * GROUP / kRows + i; };
    const int block = gridDim.y - 1 - blockIdx.y;
    sequence = task.count_sequences([&](int i) { return first_block(i) <= block; }) - 1;
    first_token = task.offsets[sequence];
    const int tokens = task.offsets[sequence + 1] - first_token;
    past = task.lengths[sequence] - tokens;
    first_row = (block - first_block(sequence)) * kRows, rows = tokens * GROUP;
  }
};

// One of the block's rows, and the keys that it sees. Rows past the last repeat it.
struct Query {
  int token, head, oldest, newest;
  uint32 ancestors;

  DEVICE Query(const Task& task, const Work& work, int index) {
    const int row = min(work.first_row + index, work.rows - 1);
    token = work.first_token + row / GROUP, head = kv_head() * GROUP + row % GROUP;
    oldest = task.starts[token], newest = work.past + (TREE ? work.rows - 1 : row) / GROUP;
    if constexpr (TREE) ancestors = task.ancestors[token];
  }

  DEVICE bool sees(int key, int past) const {
    return key >= oldest && key <= newest && (!TREE || key < past || ancestors >> key - past & 1);
  }
};

// Keys outside [oldest, newest] arrive as zeros: their rows may hold anything, and 0 * NaN is NaN.
template <int kPadded>
DEVICE void load_tile(uint16 (*target)[kPadded], const uint16* source, int first_key, int oldest,
                      int newest) {
  constexpr int kChunks = kPadded / 8 - 1;
#pragma unroll
  for (int first = 0; first < kTileKeys * kChunks; first += WARPS * kWarpSize) {
    const int index = first + threadIdx.x, key = index / kChunks;
    if (kTileKeys * kChunks % (WARPS * kWarpSize) && key >= kTileKeys) break;
    copy_async_or_zero(&target[key][index % kChunks * 8],
                       source + index * 8 + key * (HEAD_DIM - 8 * kChunks),
                       first_key + key >= oldest && first_key + key <= newest);
  }
  commit_copies();
}

// A warp's running softmax. Lane 4g + t has rows g and g + 8, and of every eight columns 2t and
// 2t + 1.
class Softmax {
 public:
  DEVICE Softmax(const Task& task, const Query (&rows)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32* pairs =
          reinterpret_cast<const uint32*>(task.query(rows[i].token, rows[i].head));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        queries_[step][i] = pairs[step * 8 + lane_index() % 4];
        queries_[step][i + 2] = pairs[step * 8 + lane_index() % 4 + 4];
      }
    }
  }

  DEVICE void score(const Task& task, const Row* keys) {
    const int lane = lane_index();
#pragma unroll
    for (auto& scores : scores_) scores[0] = scores[1] = scores[2] = scores[3] = 0.f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        uint32 b[4];
        load_matrices(b, &keys[key + lane / 16 * 8 + lane % 8][step * 16 + lane / 8 % 2 * 8]);
        Activation::mma(scores_[key / 8], queries_[step], b);
        Activation::mma(scores_[key / 8 + 1], queries_[step], b + 2);
      }
    }
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i)
      scores_[i / 4][i % 4] = task.squashed(scores_[i / 4][i % 4]);
  }

  DEVICE void hide(const Query (&rows)[2], int first_key, int past) {
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      const int key = first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      if (!rows[i / 2 % 2].sees(key, past)) scores_[i / 4][i % 4] = -kInfinity;
    }
  }

  // `scaling` is positive.
  DEVICE void exponentiate(float scaling) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = -kInfinity;
#pragma unroll
      for (auto& each : scores_) largest = fmaxf(largest, fmaxf(each[2 * row], each[2 * row + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
      largest = fmaxf(largest * scaling, maxima_[row]);
      const float decay = power_of_two(maxima_[row] - largest);
      maxima_[row] = largest, totals_[row] *= decay;
#pragma unroll
      for (int i = 2 * row; i < 2 * row + 2; ++i) {
#pragma unroll
        for (auto& each : scores_)
          totals_[row] += each[i] = power_of_two(each[i] * scaling - largest);
#pragma unroll
        for (auto& each : sums_) each[i] *= decay;
      }
    }
  }

  DEVICE void accumulate(const ValueRow* values) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      uint32 weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &scores_[key / 8 + i / 2][i % 2 * 2];
        weights[i] = Activation::round(pair[0], pair[1]);
      }
#pragma unroll
      for (int step = 0; step < kValueSteps; ++step) {
        uint32 b[4];
        load_transposed_matrices(b, &values[key + lane % 16][step * 16 + lane / 16 * 8]);
        Activation::mma(sums_[2 * step], weights, b);
        Activation::mma(sums_[2 * step + 1], weights, b + 2);
      }
    }
  }

  DEVICE void finish(const Task& task, int row, const Query& query, bool is_wanted) const {
    const int first = first_value() + lane_index() % 4 * 2;
    const float total = sum_over_lanes<1, 4>(totals_[row]);
    if constexpr (SPLIT) {
      if (!is_wanted) return;
      const uint64 head = uint64(query.token) * task.kv_heads * GROUP + query.head;
      Partial& partial = task.partials[head * gridDim.z + blockIdx.z];
      if (first == 0) partial.maximum = maxima_[row], partial.total = total;
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) {
        *reinterpret_cast<float2*>(&partial.sums[first + i * 8]) = {sums_[i][2 * row],
                                                                    sums_[i][2 * row + 1]};
      }
    } else {
      const float factor = 1.f / (total + power_of_two(task.sink(query.head) - maxima_[row]));
      uint16* result = task.result(query.token, query.head);
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) {
        store_if(is_wanted, result + first + i * 8,
                 task.finished(query.token, query.head, first + i * 8, sums_[i][2 * row] * factor,
                               sums_[i][2 * row + 1] * factor));
      }
    }
  }

 private:
  uint32 queries_[kSteps][4];
  float scores_[kTileKeys / 8][4], sums_[2 * kValueSteps][4] = {};
  float maxima_[2] = {kNoKeys, kNoKeys}, totals_[2] = {};
};

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, HEAD_DIM <= 128 ? 3 : 2)
    attend_prompt(const __grid_constant__ Task task) {
  __shared__ __align__(16) Row keys[kTileKeys];
  __shared__ __align__(16) ValueRow values[kTileKeys];
  const Work work(task);
  if (work.first_row >= work.rows) return wait_for_previous_kernel();
  const int row = warp_index() * 16 + lane_index() / 4;
  const Query first(task, work, TREE ? -work.first_row : 0), last(task, work, kRows - 1);
  const Query mine[2] = {{task, work, row}, {task, work, row + 8}};
  const auto find = [&](int key) { return task.key(work.sequence, kv_head(), key); };
  const int stride = SPLIT ? gridDim.z * kTileKeys : kTileKeys;
  int key = (first.oldest / kTileKeys + (SPLIT ? blockIdx.z : 0)) * kTileKeys;
  if (SPLIT && key > last.newest) return wait_for_previous_kernel();
  const uint16* tile = find(key);
  if constexpr (SPLIT) {  // most blocks take one tile, and would wait for it twice
    for (int i = 64 * threadIdx.x; i < kTileKeys * HEAD_DIM; i += 64 * WARPS * kWarpSize) {
      prefetch_to_l2(tile + i), prefetch_to_l2(tile + kToValues + i);
    }
  }

  wait_for_previous_kernel();
  if constexpr (SPLIT) let_next_kernel_start();
  load_tile(keys, tile, key, first.oldest, last.newest);
  Softmax softmax(task, mine);
  for (; key <= last.newest; key += stride) {
    // Not null for the last tile: ptxas 13.0 gave wrong code for that at 80 features.
    const bool has_next = key + stride <= last.newest;
    const uint16* next = find(has_next ? key + stride : key);
    wait_for_copies<0>();
    __syncthreads();
    load_tile(values, tile + kToValues + first_value(), key, first.oldest, last.newest);
    softmax.score(task, keys);
    wait_for_copies<0>();
    __syncthreads();
    if (has_next) load_tile(keys, next, key + stride, first.oldest, last.newest);
    const int all_from = TREE ? first.oldest + kWarpSize : last.oldest;
    const int all_to = TREE ? work.past : first.newest;
    if (key < all_from || key + kTileKeys - 1 > all_to) softmax.hide(mine, key, work.past);
    softmax.exponentiate(task.score_factor());
    softmax.accumulate(values);
    tile = next;
  }
  let_next_kernel_start();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    softmax.finish(task, i, mine[i], work.first_row + row + 8 * i < work.rows);
  }
}
