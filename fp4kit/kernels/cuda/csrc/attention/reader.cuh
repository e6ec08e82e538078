// Which part of a decode step's attention falls to a block of attend.cu, and how it reads the
// cache.
#pragma once

#include "attention/task.cuh"

constexpr bool kIsTree = NEW_TOKENS > 1;
constexpr int kTileKeys = 16, kBlockHeads = 8;
constexpr int kHeadBlocks = ceil_div(NEW_TOKENS * GROUP, kBlockHeads);
constexpr int kRoundsAlone = 3;  // up to here, one block is faster than a merge of several

struct Shared {
  union alignas(16) {
    struct {
      Row keys[kTileKeys], values[kTileKeys];
    };
    Partial partials[kBlockHeads];
  } warps[WARPS];
  Row queries[kBlockHeads], keys[NEW_TOKENS], values[NEW_TOKENS];  // the new tokens'
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Work {
  int sequence, kv_head;
  int first_query, queries;  // among the sequence's for this kv head, token by token
  int tokens;                // the new ones
  int newest, oldest;        // of the keys in sight. An empty slot's newest is -1.
  int first_tile, last_tile, splits;

  DEVICE Work(const Task& task) {
    sequence = blockIdx.z, kv_head = blockIdx.y / kHeadBlocks;
    tokens = kIsTree ? task.offsets[sequence + 1] - task.offsets[sequence] : 1;
    first_query = blockIdx.y % kHeadBlocks * kBlockHeads;
    queries = min(tokens * GROUP - first_query, kBlockHeads);
    if constexpr (kIsPooled) {
      const int length = task.pool.slots[sequence] < 0 ? 0 : task.pool.lengths[sequence];
      newest = length - 1, oldest = task.pool.window ? max(length - task.pool.window, 0) : 0;
    } else {
      newest = task.lengths[sequence] - 1, oldest = task.starts[first_token()];
    }
    first_tile = oldest / kTileKeys, last_tile = newest / kTileKeys;
    const int rounds = ceil_div(last_tile - first_tile + 1, WARPS);
    splits = rounds <= kRoundsAlone ? 1 : min(rounds, gridDim.x);
  }

  DEVICE int past() const { return newest + 1 - tokens; }
  DEVICE int first_token() const { return sequence * NEW_TOKENS; }
  DEVICE int token(int query) const {
    return first_token() + (kIsTree ? (first_query + query) / GROUP : 0);
  }
  DEVICE int head(int query) const {
    return kv_head * GROUP + (kIsTree ? (first_query + query) % GROUP : first_query + query);
  }
};

// A bit for each key of a tile that is before `end`.
DEVICE uint32 keys_before(int tile, int end) {
  return (1u << min(max(end - tile * kTileKeys, 0), kTileKeys)) - 1;
}

// The keys that a lane's query sees.
struct Sight {
  int oldest, end;
  uint32 ancestors = 0;  // among the keys from `end` on

  DEVICE Sight(const Task& task, const Work& work) : oldest(work.oldest), end(work.newest + 1) {
    if constexpr (kIsTree) {
      const int token = work.token(min(lane_index() / 4, work.queries - 1));
      oldest = task.starts[token], end = work.past(), ancestors = task.ancestors[token];
    }
  }

  DEVICE uint32 of(int tile) const {
    const int shift = end - tile * kTileKeys;
    const uint32 fresh = shift < 0 ? ancestors >> -shift : ancestors << min(shift, kTileKeys);
    return (keys_before(tile, end) | fresh) & ~keys_before(tile, oldest);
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

  // Hidden keys arrive as zeros: their rows may hold anything, and 0 * NaN is NaN.
  DEVICE void load(Row* target, const uint16* keys, int offset, int tile) const {
    if (tile <= work.last_tile) {
      const uint4* source = reinterpret_cast<const uint4*>(keys + offset);
      const uint32 stored = keys_before(tile, work.past()) & ~keys_before(tile, work.oldest);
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

  // Waits for the older of the two loads in flight, and adds the new tokens to their own tiles.
  DEVICE void receive(Row* target, const Row* fresh, int tile) const {
    wait_for_copies<1>();
    __syncwarp();
    const int first_place = work.past() - tile * kTileKeys;
    if (first_place < kTileKeys) {
#pragma unroll
      for (int first = 0; first < NEW_TOKENS * kChunks; first += kWarpSize) {
        const int token = (first + lane_index()) / kChunks, place = first_place + token;
        if (token >= work.tokens || uint32(place) >= kTileKeys) continue;
        const int chunk = (first + lane_index()) % kChunks;
        reinterpret_cast<uint4*>(target[place])[chunk] =
            reinterpret_cast<const uint4*>(fresh[token])[chunk];
      }
    }
    __syncwarp();
  }
};
