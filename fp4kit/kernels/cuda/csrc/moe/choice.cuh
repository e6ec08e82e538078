// From a router's logits to a token's experts and their weights, by one warp. It costs less than a
// launch, so every warp that needs the choice makes it for itself.
#pragma once

#include "common/gate.cuh"
#include "common/vector.cuh"

using Activation = ACTIVATION;

// As in router.py.
struct Choice {
  const float* logits;  // [tokens, stride]
  Vector bias, correction, scales;
  int stride;
  float factor;
};

// Lane l looks after experts l, l + 32, and so on. Build it early: it loads the biases.
class Chooser {
  static constexpr int kTurns = ceil_div(EXPERTS, kWarpSize);
  using Keys = uint32[kTurns];  // sortable, and 0 for an expert that is out of the race

 public:
  DEVICE Chooser(const Choice& choice) : choice_(choice) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int expert = min(expert_of(turn), EXPERTS - 1);
      scores_[turn] = choice.bias.at<Activation>(expert);
      ranked_[turn] = choice.correction.at<Activation>(expert);
    }
  }

  // Lane r gets the expert of rank r, for the first `count` ranks.
  DEVICE int choose(uint64 token, int count = TOP_K) {
    Keys keys;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      // Past L1, as a kernel may get here before it has waited for the previous one.
      const int expert = min(expert_of(turn), EXPERTS - 1);
      scores_[turn] += __ldcg(choice_.logits + token * choice_.stride + expert);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if constexpr (IS_SIGMOID) scores_[turn] = sigmoid(scores_[turn]);
      ranked_[turn] += scores_[turn];
      keys[turn] = expert_of(turn) < EXPERTS ? sortable(ranked_[turn]) : 0;
    }
    if constexpr (GROUPS > 1) drop_groups(keys);
    int mine = 0;
    for (int rank = 0; rank < count; ++rank) {
      const int expert = take_best(keys);
      if (lane_index() == rank) mine = expert;
    }
    return mine;
  }

  // Of each lane's expert, once all TOP_K are chosen.
  DEVICE float weigh(int expert) const {
    float weight = value_of(scores_, expert), total = 1.f;
    if constexpr (!IS_SIGMOID) {
      const float best = __shfl_sync(~0u, weight, 0);
      weight = __expf(weight - best), total = 0.f;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (expert_of(turn) < EXPERTS) total += __expf(scores_[turn] - best);
      }
      total = sum_over_lanes<1, kWarpSize>(total);
    }
    if constexpr (RENORMALIZE) {
      total = sum_over_lanes<1, kWarpSize>(lane_index() < TOP_K ? weight : 0.f) + 1e-20f;
    }
    return weight / total * choice_.factor * choice_.scales.at<Activation>(expert, 1.f);
  }

 private:
  static DEVICE int expert_of(int turn) { return turn * kWarpSize + lane_index(); }

  static DEVICE float value_of(const float (&values)[kTurns], int expert) {
    float found = 0.f;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float value = __shfl_sync(~0u, values[turn], expert % kWarpSize);
      if (turn == expert / kWarpSize) found = value;
    }
    return found;
  }

  // The earlier of two equals wins.
  static DEVICE int take_best(Keys& keys) {
    uint32 best = keys[0];
    int expert = expert_of(0);
#pragma unroll
    for (int turn = 1; turn < kTurns; ++turn) {
      if (keys[turn] > best) best = keys[turn], expert = expert_of(turn);
    }
    expert = __reduce_min_sync(~0u, best == __reduce_max_sync(~0u, best) ? expert : EXPERTS);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (expert_of(turn) == expert) keys[turn] = 0;
    }
    return expert;
  }

  DEVICE void drop_groups(Keys& keys) const {
    constexpr int kMembers = EXPERTS / GROUPS;
    uint32 mine = 0;  // lane g's is group g's
    for (int group = 0; group < GROUPS; ++group) {
      Keys members;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        members[turn] = expert_of(turn) / kMembers == group ? keys[turn] : 0;
      }
      const float best = value_of(ranked_, take_best(members));
      const float second = value_of(ranked_, take_best(members));
      if (lane_index() == group) mine = sortable(best + second);
    }
    int rank = 0;
    for (int group = 0; group < GROUPS; ++group) {
      const uint32 other = __shfl_sync(~0u, mine, group);
      rank += other > mine || (other == mine && group < lane_index());
    }
    const uint32 kept = __ballot_sync(~0u, rank < TOP_GROUPS);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!(kept >> min(expert_of(turn) / kMembers, GROUPS - 1) & 1)) keys[turn] = 0;
    }
  }

  const Choice& choice_;
  float scores_[kTurns], ranked_[kTurns];
};
