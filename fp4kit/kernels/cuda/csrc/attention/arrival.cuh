// How attend.cu readies its new tokens: norms and rope into shared memory, and the write to the
// cache. Build one before the wait for the previous kernel, so that its sines are ready by then.
#pragma once

#include "attention/reader.cuh"
#include "attention/rope.cuh"

DEVICE bool stores_to_cache() { return blockIdx.x == 0 && blockIdx.y % kHeadBlocks == 0; }

#if NEW_TOKENS == 1

// A warp takes a head.
struct Arrival {
  const Rope rope;
  uint16* const place;

  DEVICE Arrival(const Task& task, const Work& work)
      : rope(task, work.sequence), place(task.key(work.sequence, work.kv_head, work.newest)) {}

  DEVICE void prepare(const Task& task, const Work& work, Shared& shared) const {
    const int token = work.sequence, offset = work.kv_head * HEAD_DIM;
    for (int head = warp_index(); head < work.queries + 2; head += WARPS) {
      if (head < work.queries) {
        rope.apply(task.query(token, work.head(head)), task.query_norm, shared.queries[head]);
      } else if (head == work.queries) {
        rope.apply(task.keys[token] + offset, task.key_norm, shared.keys[0]);
        __syncwarp();
        if (stores_to_cache()) Value(shared.keys[0]).store(place);
      } else {
        Value value(task.values[token] + offset);
        value.normalize(task.value_epsilon);
        value.store(shared.values[0]);
        if (stores_to_cache()) value.store(place + kToValues);
      }
    }
  }
};

#else

// A warp takes two tokens. All their heads load first, so that the latency counts once.
class Arrival {
  static_assert(NEW_TOKENS <= 2 * WARPS);

  struct Token {
    const int index;
    const Rope rope;
    uint16* const place;

    DEVICE Token(const Task& task, const Work& work, int index)
        : index(index),
          rope(task, work.first_token() + min(index, work.tokens - 1)),
          place(task.key(work.sequence, work.kv_head, min(work.past() + index, work.newest))) {}
  };

 public:
  DEVICE Arrival(const Task& task, const Work& work)
      : tokens_{{task, work, warp_index()}, {task, work, warp_index() + WARPS}} {}

  DEVICE void prepare(const Task& task, const Work& work, Shared& shared) const {
    load(task, work, shared);
#pragma unroll
    for (const Token& token : tokens_) {
      if (token.index >= work.tokens) break;
      const int first = token.index * GROUP - work.first_query;
      for (int i = max(first, 0); i < min(first + GROUP, work.queries); ++i) {
        token.rope.apply(shared.queries[i], task.query_norm, shared.queries[i]);
      }
      token.rope.apply(shared.keys[token.index], task.key_norm, shared.keys[token.index]);
      Value value(shared.values[token.index]);
      value.normalize(task.value_epsilon);
      if constexpr (NORMED_VALUES) value.store(shared.values[token.index]);
      __syncwarp();
      if (!stores_to_cache()) continue;
      Value(shared.keys[token.index]).store(token.place);
      value.store(token.place + kToValues);
    }
  }

 private:
  static DEVICE void load(const Task& task, const Work& work, Shared& shared) {
    for (int i = threadIdx.x; i < max(work.tokens, work.queries) * kChunks; i += blockDim.x) {
      const int row = i / kChunks, feature = i % kChunks * 8, token = work.first_token() + row;
      const auto copy = [&](Row* target, const uint16* head, int rows) {
        copy_async(shared_address(&target[row][feature]), head + feature, row < rows);
      };
      copy(shared.queries, task.query(work.token(row), work.head(row)), work.queries);
      copy(shared.keys, task.keys[token] + work.kv_head * HEAD_DIM, work.tokens);
      copy(shared.values, task.values[token] + work.kv_head * HEAD_DIM, work.tokens);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  const Token tokens_[2];
};

#endif
