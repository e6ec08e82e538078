// What the attention kernels are asked to compute, and where its keys and values lie.
//
// The new tokens of all sequences lie end to end. GROUP query heads share each kv head (GQA).
// A page holds kPageKeys tokens of one sequence: [layers, kv heads, keys then values, token,
// HEAD_DIM]. In latent attention it holds keys alone, whose first LATENT_DIM features are the
// values.
//
// attend.cu also takes a pool: a serving engine's pages, in which each key is followed by its
// value, and a head's keys lie POOL_KEY_STRIDE apart.
#pragma once

#include "common/gate.cuh"

using Activation = ACTIVATION;

constexpr int kPageKeys = PAGE_TOKENS;
constexpr int kPlane = kPageKeys * HEAD_DIM, kPlanes = LATENT_DIM ? 1 : 2;
constexpr bool kIsPooled = POOL_KEY_STRIDE > 0;
constexpr int kToValues = kIsPooled ? HEAD_DIM : (kPlanes - 1) * kPlane;  // from a key
constexpr int kKeyGap = kIsPooled ? POOL_KEY_STRIDE - HEAD_DIM : 0;       // between two keys
constexpr int kValueDim = LATENT_DIM ? LATENT_DIM : HEAD_DIM;
constexpr int kSteps = HEAD_DIM / 16, kHalf = HEAD_DIM / 2;
constexpr int kChunks = HEAD_DIM * sizeof(uint16) / sizeof(uint4);
constexpr float kLog2E = 1.44269504f;
constexpr float kNoKeys = -1e30f;  // a maximum that is finite, so that differences are never NaN

// A softmax over some of the keys, in powers of two.
struct alignas(16) Partial {
  float sums[kValueDim];
  float maximum, total;
};

struct Rows {
  uint16* data;
  int stride;

  DEVICE uint16* operator[](int token) const { return data + uint64(token) * stride; }
};

// As in pool.py. It stands in for a Task's starts, offsets, lengths and pages.
struct Pool {
  uint16* data;
  const int *table, *lengths;
  const long long* slots;
  long long page_stride, head_stride;
  int table_stride, window;

  DEVICE uint16* key(int sequence, int kv_head, int index) const {
    const int page = table[sequence * table_stride + index / kPageKeys];
    return data + page * page_stride + kv_head * head_stride + index % kPageKeys * POOL_KEY_STRIDE;
  }
};

struct Task {
  Rows queries, keys, values;  // of the new tokens. If GATED, each query is followed by its gates.
  const long long* positions;  // [tokens], for the rope
  const long long* starts;     // [tokens]: the oldest key that each may see
  const long long* offsets;    // [sequences + 1], of each one's new tokens
  const long long* lengths;    // [sequences], the new tokens included
  const uint64* pages;         // addresses [most pages, page_stride], a column a sequence
  const long long* ancestors;  // with TREE, [tokens]: a bit for each new token that it may see
  const float* frequencies;    // [rotated_pairs]
  const uint16 *query_norm, *key_norm;  // [HEAD_DIM], or null
  const uint16* sinks;                  // [query heads], or null
  uint16* output;                       // [tokens, query heads, kValueDim]
  Partial* partials;                    // for split-K: [sequences, query heads, splits]
  uint32* arrivals;                     // attend.cu's: [sequences, grid.y], zero between launches
  Pool pool;
  int sequences, page_stride, layer, kv_heads, rotated_pairs, splits;
  float scaling, cap, rope_scaling, epsilon, norm_offset, value_epsilon;

  DEVICE uint16* query(int token, int head) const {
    return queries[token] + head * (GATED ? 2 : 1) * HEAD_DIM;
  }

  // A head's results at `feature` and the one after, through their gates and rounded.
  DEVICE uint32 finished(int token, int head, int feature, float low, float high) const {
    if constexpr (GATED) {
      const uint16* gates = query(token, head) + HEAD_DIM + feature;
      const float2 pair = widen_pair<Activation>(*reinterpret_cast<const uint32*>(gates));
      low *= sigmoid(pair.x), high *= sigmoid(pair.y);
    }
    return Activation::round(low, high);
  }

  DEVICE uint16* result(int token, int head) const {
    return output + (uint64(token) * GROUP * kv_heads + head) * kValueDim;
  }

  DEVICE uint16* key(int sequence, int kv_head, int index) const {
    if constexpr (kIsPooled) return pool.key(sequence, kv_head, index);
    uint16* page = reinterpret_cast<uint16*>(pages[index / kPageKeys * page_stride + sequence]);
    return page + (layer * kv_heads + kv_head) * kPlanes * kPlane + index % kPageKeys * HEAD_DIM;
  }

  // A score is squashed(product) * score_factor(), in powers of two. With CAPPED, it is
  // soft-capped.
  DEVICE float squashed(float product) const {
    return CAPPED ? tanhf(product * (scaling / cap)) : product;
  }
  DEVICE float score_factor() const { return (CAPPED ? cap : scaling) * kLog2E; }

  // A sink is a key with a learned score and no value.
  DEVICE float sink(int head) const {
    return sinks ? Activation::widen(sinks[head]) * kLog2E : -kInfinity;
  }

  // How many sequences, from the first on, have `is_past` true of them. A whole warp asks.
  template <class Predicate>
  DEVICE int count_sequences(Predicate is_past) const {
    int count = 0;
    for (int first = 0; first < sequences; first += kWarpSize) {
      const int sequence = first + lane_index();
      count += __popc(__ballot_sync(~0u, sequence < sequences && is_past(sequence)));
    }
    return count;
  }

  // Where a new token's first key goes, or null for a spare token. A whole warp asks.
  DEVICE uint16* new_key(int token) const {
    const int sequence = count_sequences([&](int i) { return offsets[i + 1] <= token; });
    if (sequence == sequences) return nullptr;
    return key(sequence, 0, lengths[sequence] - (offsets[sequence + 1] - token));
  }

  // By a warp.
  DEVICE void clear_result(int token, int head) const {
    uint4* chunks = reinterpret_cast<uint4*>(result(token, head));
    for (int i = lane_index(); i < kValueDim / 8; i += kWarpSize) chunks[i] = {};
  }
};

// The keys that attend_prompt.cu scores at a time: as many as the registers hold.
constexpr int kPromptKeys = HEAD_DIM <= 128 ? 64 : 32;

using Row = uint16[HEAD_DIM + 8];  // in shared memory: padded, so that eight rows span all banks
