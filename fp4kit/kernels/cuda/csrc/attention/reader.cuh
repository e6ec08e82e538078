// Which part of a decode step's attention falls to a block of attend.cu, and how it reads the
// cache.
#pragma once

#include "attention/task.cuh"

constexpr int kTileKeys = 16, kBlockHeads = 8;
constexpr int kHeadBlocks = ceil_div(GROUP, kBlockHeads);
constexpr int kRoundsAlone = 3;  // up to here, one block is faster than a merge of several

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
  int newest, oldest;  // of the keys in sight. An empty slot's newest is -1.
  int first_tile, last_tile, splits;

  DEVICE Work(const Task& task) {
    sequence = blockIdx.z, kv_head = blockIdx.y / kHeadBlocks;
    const int heads_before = blockIdx.y % kHeadBlocks * kBlockHeads;
    first_head = kv_head * GROUP + heads_before, heads = min(GROUP - heads_before, kBlockHeads);
    if constexpr (kIsPooled) {
      const int length = task.pool.slots[sequence] < 0 ? 0 : task.pool.lengths[sequence];
      newest = length - 1, oldest = task.pool.window ? max(length - task.pool.window, 0) : 0;
    } else {
      newest = task.lengths[sequence] - 1, oldest = task.starts[sequence];
    }
    first_tile = oldest / kTileKeys, last_tile = newest / kTileKeys;
    const int rounds = ceil_div(last_tile - first_tile + 1, WARPS);
    splits = rounds <= kRoundsAlone ? 1 : min(rounds, gridDim.x);
  }
};

// A warp's way through the cache.
struct Reader {
  const Task& task;
  const Work& work;

  // The tile's first key, or the last tile's if it is past that.
  DEVICE const uint16* find(int tile) const {
    return task.key(work.sequence, work.kv_head, min(tile, work.last_tile) * kTileKeys);
  }

  // A bit for each key of the tile that is in sight and before `end`.
  DEVICE uint32 visible(int tile, int end) const {
    const auto below = [&](int key) { return (1u << min(max(key, 0), kTileKeys)) - 1; };
    return below(end - tile * kTileKeys) & ~below(work.oldest - tile * kTileKeys);
  }

  // Hidden keys arrive as zeros: their rows may hold anything, and 0 * NaN is NaN.
  DEVICE void load(Row* target, const uint16* keys, int offset, int tile) const {
    if (tile <= work.last_tile) {
      const uint4* source = reinterpret_cast<const uint4*>(keys + offset);
      const uint32 stored = visible(tile, work.newest);
#pragma unroll
      for (int chunk = 0; chunk < kTileKeys * kChunks; chunk += kWarpSize) {
        const int index = chunk + lane_index(), key = index / kChunks;
        copy_async_or_zero(&target[key][index % kChunks * 8], source + index + key * (kKeyGap / 8),
                           stored >> key & 1);
      }
    }
    commit_copies();
  }

  DEVICE void prefetch(const uint16* keys, int tile) const {
    if (tile > work.last_tile) return;
    for (int i = lane_index() * 64; i < kTileKeys * HEAD_DIM; i += kWarpSize * 64) {
      const uint16* line = keys + i + i / HEAD_DIM * kKeyGap;
      prefetch_to_l2(line), prefetch_to_l2(line + kToValues);
    }
  }

  // Waits for the older of the two loads in flight, and adds the new token to its own tile.
  DEVICE void receive(Row* target, const Row& fresh, int tile) const {
    wait_for_copies<1>();
    __syncwarp();
    if (tile == work.last_tile && lane_index() < kChunks) {
      reinterpret_cast<uint4*>(target[work.newest % kTileKeys])[lane_index()] =
          reinterpret_cast<const uint4*>(fresh)[lane_index()];
    }
    __syncwarp();
  }
};
