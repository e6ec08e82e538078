// One new token's attention: the heads' norms, rope, the write to the cache, and the softmax.
//
// A block takes one sequence and up to eight query heads that share their keys. The cache is cut
// into tiles of 16 keys, which are dealt to the warps of the blocks along grid.x. Each warp keeps a
// running softmax. The warps' results are merged in shared memory, and the blocks' by whichever
// ends last, both in a fixed order.
//
//     scores [heads, 16 keys] = queries [heads, HEAD_DIM] * keys^T
//     sums^T [HEAD_DIM, heads] += values^T * exp(scores)^T
//
// The first product leaves the scores in just the layout that the second wants them in.
#include "ptx.cuh"

using Activation = ACTIVATION;

constexpr int kTileKeys = 16, kBlockHeads = 8;
constexpr int kSteps = HEAD_DIM / 16, kHalf = HEAD_DIM / 2;
constexpr int kChunks = HEAD_DIM * sizeof(uint16) / sizeof(uint4);
constexpr int kHeadBlocks = ceil_div(GROUP, kBlockHeads);
constexpr int kRoundsAlone = 3;  // up to here, one block is faster than a merge of several
constexpr float kLog2E = 1.44269504f;

// A softmax over some of the keys, in powers of two.
struct alignas(16) Partial {
  float sums[HEAD_DIM];
  float maximum, total;
};

// Mirrored in decode/attention.py.
struct Task {
  const uint16* qkv;                    // [batch, query heads + 2 * kv_heads, HEAD_DIM]
  uint16 *keys, *values;                // [batch, kv_heads, rows, HEAD_DIM]; slot s is row s % rows
  const bool* mask;                     // [batch, capacity]
  const long long* length;              // the new token's slot
  const long long* positions;           // [batch]
  const float* frequencies;             // [HEAD_DIM / 2]
  const uint16 *query_norm, *key_norm;  // [HEAD_DIM], or null
  const uint16* sinks;                  // [query heads], or null
  uint16* output;                       // [batch, query heads, HEAD_DIM]
  Partial* partials;                    // [batch, query heads, grid.x]
  uint32* arrivals;                     // [batch, grid.y], zero between launches
  int kv_heads, rows, capacity, window;
  float scaling, rope_scaling, epsilon;
};

using Row = uint16[HEAD_DIM + 8];  // padded, so that eight rows span all banks

struct Shared {
  union alignas(16) {
    struct {
      Row keys[kTileKeys], values[kTileKeys];
    };
    Partial partials[kBlockHeads];
  } warps[WARPS];
  Row queries[kBlockHeads], key, value;  // the new token's
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Work {
  int sequence, kv_head, first_head, heads;
  int slot, first_slot;  // the new token's, and the oldest in its window
  int first_tile, last_tile, splits;
  uint64 cache_row;

  DEVICE Work(const Task& task) {
    sequence = blockIdx.z, kv_head = blockIdx.y / kHeadBlocks;
    const int heads_before = blockIdx.y % kHeadBlocks * kBlockHeads;
    first_head = kv_head * GROUP + heads_before, heads = min(GROUP - heads_before, kBlockHeads);
    slot = *task.length, first_slot = max(0, slot - task.window + 1);
    first_tile = first_slot / kTileKeys, last_tile = slot / kTileKeys;
    const int rounds = ceil_div(last_tile - first_tile + 1, WARPS);
    splits = rounds <= kRoundsAlone ? 1 : min(rounds, gridDim.x);
    cache_row = uint64(sequence * task.kv_heads + kv_head) * task.rows;
  }
};

// A warp's way through the cache.
struct Reader {
  const Task& task;
  const Work& work;

  // A bit for each key of the tile that an earlier step wrote and that this one may see.
  DEVICE uint32 visible(int tile) const {
    const int slot = tile * kTileKeys + lane_index();
    const bool is_stored = lane_index() < kTileKeys && slot >= work.first_slot && slot < work.slot;
    return __ballot_sync(~0u, is_stored && task.mask[uint64(work.sequence) * task.capacity + slot]);
  }

  DEVICE uint64 offset(int slot) const { return (work.cache_row + slot % task.rows) * HEAD_DIM; }

  // Hidden keys arrive as zeros: their rows may hold anything, and 0 * NaN is NaN.
  DEVICE void load(Row* target, const uint16* cache, int tile, uint32 visible) const {
    if (tile <= work.last_tile) {
      const uint4* source = reinterpret_cast<const uint4*>(cache + offset(tile * kTileKeys));
#pragma unroll
      for (int chunk = 0; chunk < kTileKeys * kChunks; chunk += kWarpSize) {
        const int index = chunk + lane_index(), key = index / kChunks;
        copy_async_or_zero(&target[key][index % kChunks * 8], source + index, visible >> key & 1);
      }
    }
    commit_copies();
  }

  DEVICE void prefetch(int tile) const {
    if (tile > work.last_tile) return;
    const uint64 start = offset(tile * kTileKeys);
    for (int i = lane_index() * 64; i < kTileKeys * HEAD_DIM; i += kWarpSize * 64) {
      prefetch_to_l2(task.keys + start + i), prefetch_to_l2(task.values + start + i);
    }
  }

  // Waits for the older of the two loads in flight, and adds the new token to its own tile.
  DEVICE void receive(Row* target, const Row& fresh, int tile) const {
    wait_for_copies<1>();
    __syncwarp();
    if (tile == work.last_tile && lane_index() < kChunks) {
      reinterpret_cast<uint4*>(target[work.slot % kTileKeys])[lane_index()] =
          reinterpret_cast<const uint4*>(fresh)[lane_index()];
    }
    __syncwarp();
  }
};

// A warp prepares a head of the new token. Each lane takes features i and i + HEAD_DIM / 2.
class Rope {
  static constexpr int kTurns = ceil_div(kHalf, kWarpSize);

 public:
  DEVICE Rope(const Task& task, const Work& work) : epsilon_(task.epsilon) {
    const float position = task.positions[work.sequence];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      sincosf(position * task.frequencies[feature(turn)], &sines_[turn], &cosines_[turn]);
      sines_[turn] *= task.rope_scaling, cosines_[turn] *= task.rope_scaling;
    }
  }

  DEVICE void apply(const uint16* head, const uint16* norm, Row& target) const {
    float low[kTurns], high[kTurns], squares = 0.f;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = feature(turn);
      low[turn] = Activation::widen(head[i]), high[turn] = Activation::widen(head[i + kHalf]);
      if (has_feature(turn)) squares += low[turn] * low[turn] + high[turn] * high[turn];
      if (norm) low[turn] *= Activation::widen(norm[i]);
      if (norm) high[turn] *= Activation::widen(norm[i + kHalf]);
    }
    const float factor =
        norm ? rsqrtf(sum_over_lanes<1, kWarpSize>(squares) / HEAD_DIM + epsilon_) : 1.f;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float sine = sines_[turn] * factor, cosine = cosines_[turn] * factor;
      const uint32 pair = Activation::round(low[turn] * cosine - high[turn] * sine,
                                            high[turn] * cosine + low[turn] * sine);
      if (has_feature(turn))
        target[feature(turn)] = pair, target[feature(turn) + kHalf] = pair >> 16;
    }
  }

 private:
  static DEVICE bool has_feature(int turn) { return turn * kWarpSize + lane_index() < kHalf; }
  static DEVICE int feature(int turn) { return min(turn * kWarpSize + lane_index(), kHalf - 1); }

  float sines_[kTurns], cosines_[kTurns];
  const float epsilon_;
};

DEVICE void prepare_token(const Task& task, const Work& work, const Rope& rope, Shared& shared) {
  const int query_heads = task.kv_heads * GROUP, lane = lane_index();
  const uint16* qkv =
      task.qkv + uint64(work.sequence) * (query_heads + 2 * task.kv_heads) * HEAD_DIM;
  const uint16* key = qkv + (query_heads + work.kv_head) * HEAD_DIM;
  const auto store = [&](uint16* cache, uint4 chunk) {
    if (blockIdx.x > 0 || blockIdx.y % kHeadBlocks > 0) return;
    reinterpret_cast<uint4*>(cache + Reader{task, work}.offset(work.slot))[lane] = chunk;
  };
  for (int head = warp_index(); head < work.heads + 2; head += WARPS) {
    if (head < work.heads) {
      rope.apply(qkv + (work.first_head + head) * HEAD_DIM, task.query_norm, shared.queries[head]);
    } else if (head == work.heads) {
      rope.apply(key, task.key_norm, shared.key);
      __syncwarp();
      if (lane < kChunks) store(task.keys, reinterpret_cast<uint4*>(shared.key)[lane]);
    } else if (lane < kChunks) {
      const uint4 chunk = reinterpret_cast<const uint4*>(key + task.kv_heads * HEAD_DIM)[lane];
      store(task.values, reinterpret_cast<uint4*>(shared.value)[lane] = chunk);
    }
  }
}

// A warp's running softmax. Lane 4g + t has head g's maximum, and heads 2t and 2t + 1's sums.
// The heads past the block's last hold garbage, which mixes with nothing.
class Softmax {
 public:
  DEVICE void score(const Row* queries, const Row* keys, uint32 visible, float scaling) {
    const int head = lane_index() / 4, column = lane_index() % 4 * 2;
    float scores[2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32* query = reinterpret_cast<const uint32*>(&queries[head][step * 16 + column]);
      uint32 a[4] = {query[0], 0, query[4], 0}, b[4];
      load_matrices(b, fragment(keys, step));
      Activation::mma(scores[0], a, b), Activation::mma(scores[1], a, b + 2);
    }
    float mine[4], maximum = maximum_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_visible = visible >> (i / 2 * 8 + column + i % 2) & 1;
      mine[i] = is_visible ? scores[i / 2][i % 2] * scaling : -kInfinity;
      maximum = fmaxf(maximum, mine[i]);
    }
    maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 1));
    maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
    const float decay = exp2f(maximum_ - maximum);
    maximum_ = maximum, total_ *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) total_ += mine[i] = exp2f(mine[i] - maximum);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      weights_[i] = Activation::round(mine[2 * i], mine[2 * i + 1]);
      const float factor = __shfl_sync(~0u, decay, (column + i) * 4);
#pragma unroll
      for (auto& sums : sums_) sums[i] *= factor, sums[i + 2] *= factor;
    }
  }

  DEVICE void accumulate(const Row* values) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32 a[4];
      load_transposed_matrices(a, fragment(values, step));
      Activation::mma(sums_[step], a, weights_);
    }
  }

  DEVICE void store(Partial* heads) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    const float total = sum_over_lanes<1, 4>(total_);
    if (t == 0) heads[g].maximum = maximum_, heads[g].total = total;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        heads[2 * t + i % 2].sums[step * 16 + i / 2 * 8 + g] = sums_[step][i];
      }
    }
  }

  static constexpr float kNoKeys = -1e30f;  // finite, so that differences are never NaN

 private:
  static DEVICE const uint16* fragment(const Row* tile, int step) {
    const int lane = lane_index();
    return &tile[lane / 16 * 8 + lane % 8][step * 16 + lane / 8 % 2 * 8];
  }

  float maximum_ = kNoKeys, total_ = 0.f, sums_[kSteps][4] = {};
  uint32 weights_[2];
};

// Four features of one head, over several partial results.
struct Merged {
  int feature;
  float maximum = Softmax::kNoKeys, total = 0.f;
  float4 sums = {};

  // All of a batch's loads are in flight together.
  template <int kBatch, class Source>
  DEVICE void add(int count, Source partial) {
    float4 parts[kBatch];
    float maxima[kBatch], totals[kBatch], largest = maximum;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Partial& each = partial(min(i, count - 1));
      parts[i] = *reinterpret_cast<const float4*>(&each.sums[feature]);
      maxima[i] = each.maximum, totals[i] = each.total;
      largest = fmaxf(largest, maxima[i]);
    }
    const float decay = exp2f(maximum - largest);
    maximum = largest, total *= decay;
    sums = {sums.x * decay, sums.y * decay, sums.z * decay, sums.w * decay};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = i < count ? exp2f(maxima[i] - largest) : 0.f;
      total += totals[i] * factor;
      sums.x += parts[i].x * factor, sums.y += parts[i].y * factor;
      sums.z += parts[i].z * factor, sums.w += parts[i].w * factor;
    }
  }

  DEVICE void store(Partial& partial) const {
    *reinterpret_cast<float4*>(&partial.sums[feature]) = sums;
    if (feature == 0) partial.maximum = maximum, partial.total = total;
  }

  // A sink is a key with a learned score and no value.
  DEVICE void finish(float sink, uint16* head) const {
    const float factor = 1.f / (total + exp2f(sink * kLog2E - maximum));
    *reinterpret_cast<uint2*>(head + feature) = {
        Activation::round(sums.x * factor, sums.y * factor),
        Activation::round(sums.z * factor, sums.w * factor)};
  }
};

DEVICE void merge(const Task& task, const Work& work, const Shared& shared) {
  const uint64 first_head = uint64(work.sequence) * task.kv_heads * GROUP + work.first_head;
  const auto for_each_quad = [&](auto body) {
    for (int i = threadIdx.x * 4; i < work.heads * HEAD_DIM; i += WARPS * kWarpSize * 4) {
      const int head = i / HEAD_DIM;
      const float sink =
          task.sinks ? Activation::widen(task.sinks[work.first_head + head]) : -kInfinity;
      body(head, Merged{i % HEAD_DIM}, sink, task.output + (first_head + head) * HEAD_DIM);
    }
  };
  for_each_quad([&](int head, Merged merged, float sink, uint16* output) {
    merged.add<WARPS>(WARPS, [&](int warp) -> auto& { return shared.warps[warp].partials[head]; });
    if (work.splits == 1) return merged.finish(sink, output);
    merged.store(task.partials[(first_head + head) * gridDim.x + blockIdx.x]);
  });
  if (work.splits == 1) return;

  __syncthreads();
  uint32* arrivals = &task.arrivals[work.sequence * gridDim.y + blockIdx.y];
  if (!__syncthreads_or(threadIdx.x == 0 && is_last_to_arrive(arrivals, work.splits))) return;
  for_each_quad([&](int head, Merged merged, float sink, uint16* output) {
    const Partial* partials = &task.partials[(first_head + head) * gridDim.x];
    for (int first = 0; first < work.splits; first += 8) {
      merged.add<8>(work.splits - first, [&](int i) -> auto& { return partials[first + i]; });
    }
    merged.finish(sink, output);
  });
}

extern "C" __global__ void __launch_bounds__(WARPS* kWarpSize, 2)
    attend(const __grid_constant__ Task task) {
  extern __shared__ __align__(16) uint8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // Only qkv comes from the previous kernel, so the cache loads while that still runs.
  const Work work(task);
  if (blockIdx.x >= work.splits) return;
  const Reader reader{task, work};
  auto& mine = shared.warps[warp_index()];
  const int stride = work.splits * WARPS;
  int tile = work.first_tile + blockIdx.x * WARPS + warp_index();
  uint32 visible = reader.visible(tile), next_visible = reader.visible(tile + stride);
  reader.load(mine.keys, task.keys, tile, visible);
  reader.load(mine.values, task.values, tile, visible);
  for (int round = 1; round < kRoundsAlone; ++round) reader.prefetch(tile + round * stride);
  const Rope rope(task, work);

  wait_for_previous_kernel();
  let_next_kernel_start();
  prepare_token(task, work, rope, shared);
  __syncthreads();

  Softmax softmax;
  for (; tile <= work.last_tile; tile += stride) {
    if (tile == work.last_tile) visible |= 1 << work.slot % kTileKeys;
    reader.receive(mine.keys, shared.key, tile);
    softmax.score(shared.queries, mine.keys, visible, task.scaling * kLog2E);
    __syncwarp();
    reader.load(mine.keys, task.keys, tile + stride, next_visible);
    reader.receive(mine.values, shared.value, tile);
    softmax.accumulate(mine.values);
    __syncwarp();
    reader.load(mine.values, task.values, tile + stride, next_visible);
    visible = next_visible, next_visible = reader.visible(tile + 2 * stride);
  }
  softmax.store(mine.partials);
  __syncthreads();
  merge(task, work, shared);
}
