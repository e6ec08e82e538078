// A new token's heads on their way in: RMS norms, and the rotary embedding of queries and keys.
#pragma once

#include "attention/task.cuh"

// A warp prepares a head of a new token, and each lane some pairs of its features. Of the first
// task.rotated_pairs, pair i is features i and i + rotated_pairs. The rest are neighbours, and
// stay.
class Rope {
  static constexpr int kTurns = ceil_div(kHalf, kWarpSize);

 public:
  DEVICE Rope(const Task& task, int token) : task_(task) {
    const float position = task.positions[token];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      sines_[turn] = 0.f, cosines_[turn] = 1.f;
      if (!is_rotated(turn)) continue;
      sincosf(position * task.frequencies[pair(turn)], &sines_[turn], &cosines_[turn]);
      sines_[turn] *= task.rope_scaling, cosines_[turn] *= task.rope_scaling;
    }
  }

  // `target` may be `head`.
  DEVICE void apply(const uint16* head, const uint16* norm, uint16* target) const {
    float low[kTurns], high[kTurns], squares = 0.f;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = first(turn), j = second(turn);
      low[turn] = Activation::widen(head[i]), high[turn] = Activation::widen(head[j]);
      if (has_pair(turn)) squares += low[turn] * low[turn] + high[turn] * high[turn];
      if (norm) low[turn] *= Activation::widen(norm[i]) + task_.norm_offset;
      if (norm) high[turn] *= Activation::widen(norm[j]) + task_.norm_offset;
    }
    const float factor =
        norm ? rsqrtf(sum_over_lanes<1, kWarpSize>(squares) / HEAD_DIM + task_.epsilon) : 1.f;
    __syncwarp();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float sine = sines_[turn] * factor, cosine = cosines_[turn] * factor;
      const uint32 both = Activation::round(low[turn] * cosine - high[turn] * sine,
                                            high[turn] * cosine + low[turn] * sine);
      if (has_pair(turn)) target[first(turn)] = both, target[second(turn)] = both >> 16;
    }
  }

 private:
  static DEVICE bool has_pair(int turn) { return turn * kWarpSize + lane_index() < kHalf; }
  static DEVICE int pair(int turn) { return min(turn * kWarpSize + lane_index(), kHalf - 1); }
  DEVICE bool is_rotated(int turn) const { return pair(turn) < task_.rotated_pairs; }
  DEVICE int first(int turn) const { return is_rotated(turn) ? pair(turn) : 2 * pair(turn); }
  DEVICE int second(int turn) const {
    return first(turn) + (is_rotated(turn) ? task_.rotated_pairs : 1);
  }

  const Task& task_;
  float sines_[kTurns], cosines_[kTurns];
};

// grid.x takes the tokens, and the warps along grid.y share out a token's heads. `body` gets a
// head's index and its kv head's, which is negative for a query.
template <class Body>
DEVICE void for_each_new_head(const Task& task, Body body) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int query_heads = task.kv_heads * GROUP;
  for (int head = blockIdx.y * WARPS + warp_index(); head < query_heads + task.kv_heads;
       head += gridDim.y * WARPS) {
    body(head, head - query_heads);
  }
}

// A value head, in a warp's registers. If NORMED_VALUES, it goes through a norm without weights.
class Value {
  static constexpr int kTurns = ceil_div(kChunks, kWarpSize);

 public:
  DEVICE Value(const uint16* head) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (has(turn)) chunks_[turn] = reinterpret_cast<const Octet*>(head)[chunk(turn)];
    }
  }

  DEVICE void normalize(float epsilon) {
    if constexpr (!NORMED_VALUES) return;
    float squares = 0.f;
    for_each_pair([&](uint32&, float2 pair) { squares += pair.x * pair.x + pair.y * pair.y; });
    const float factor = rsqrtf(sum_over_lanes<1, kWarpSize>(squares) / HEAD_DIM + epsilon);
    for_each_pair([&](uint32& bits, float2 pair) {
      bits = Activation::round(pair.x * factor, pair.y * factor);
    });
  }

  DEVICE void store(uint16* target) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (has(turn)) reinterpret_cast<Octet*>(target)[chunk(turn)] = chunks_[turn];
    }
  }

 private:
  static DEVICE int chunk(int turn) { return turn * kWarpSize + lane_index(); }
  static DEVICE bool has(int turn) { return chunk(turn) < kChunks; }

  template <class Body>
  DEVICE void for_each_pair(Body body) {
#pragma unroll
    for (int i = 0; i < 4 * kTurns; ++i) {
      uint32& bits = chunks_[i / 4].pairs[i % 4];
      body(bits, widen_pair<Activation>(bits));
    }
  }

  Octet chunks_[kTurns] = {};
};
