// From the warps' partial sums to y: add up in a fixed order, scale, add the bias, round once.
//
// Sums travel as fragments of 16 rows by 8 tokens, laid out as the tensor cores leave them:
// lane 4g + t holds rows 2g and 2g + 1 of tokens 2t and 2t + 1. Each fragment has an owner among
// the blocks that split K. Every slice of K writes its part into the owner's shared memory,
// where one warp adds the parts up.
#pragma once

#include "gemm/work.cuh"
#if SPLIT_K > 1
#include "common/ptx_hopper.cuh"
#endif

// kWarps warps take part. Within the block they cut K into kBlockSlices.
template <int kWarps, int kBlockSlices>
class Epilogue {
  static constexpr int kSlices = kBlockSlices * SPLIT_K;
  static constexpr int kFragments = TILES * kTokenGroups;
  static constexpr int kWarpsPerTile = kWarps / TILES;
  static constexpr int kGroupsPerTurn = SPLIT_K * kWarpsPerTile;
  static constexpr int kTurns = ceil_div(kTokenGroups, kGroupsPerTurn);
  // The tokens' factors wait in shared memory. Global loads may alias y, so each would wait for the
  // store before it.
  static constexpr bool kStagesFactors = NORMED || SCALED;
  // The four lanes of a pair of rows take turns at an adapter's ranks, and load this many early.
  static constexpr int kEarlyRanks = 4;
  static_assert(kWarpsPerTile >= 1, "each tile needs a warp to finish it");

 public:
  // May overlay the main loop's buffers.
  using Inbox = float4[ceil_div(kFragments, SPLIT_K)][kSlices][kWarpSize];

  // Build it early, so that other work hides the latency of its loads. Given Stream-K's `slot`,
  // it only leaves the sums there.
  DEVICE Epilogue(const Problem& problem, const Work& work, int warp, float4* slot = nullptr)
      : problem_(problem), work_(work), warp_(warp), tile_(uint32(warp) % TILES), slot_(slot) {
    const Origin origin(tile_, lane_index() / 4);
    part_ = work.part + origin.way;
    row_ = (work.first_tile + origin.tile) * kTileRows + 2 * origin.pair;
    if constexpr (Format::kHasMultipliers) {
#pragma unroll
      for (int i = 0; i < 2; ++i) multipliers_[i] = problem.parts[part_].multipliers[stored_row(i)];
    }
    if constexpr (ADAPTED) {
      const Adapter& adapter = problem.parts[part_].adapter;
#pragma unroll
      for (int i = 0; i < kEarlyRanks; ++i) {
#pragma unroll
        for (int row = 0; row < 2; ++row) early_ups_[i][row] = up_of(adapter, row, i);
      }
    }
  }

  // By one thread, before the cluster's barrier.
  static DEVICE void expect_delivery() {
#if SPLIT_K > 1
    const int owned = ceil_div(kFragments - blockIdx.x % SPLIT_K, SPLIT_K);
    delivered().init(1);
    delivered().arrive_and_expect(owned * (kSlices - kBlockSlices) * kWarpSize * sizeof(float4));
    publish_barriers();
#endif
  }

  // Unlike the weights, these may come from the previous kernel: wait for that first.
  DEVICE void load_operands() {
    if (is_partial()) return;
    if (const uint16* bias = problem_.parts[part_].bias) {
      bias_[0] = bias[stored_row(0)], bias_[1] = bias[stored_row(1)];
    }
    if constexpr (RESIDUAL) {
      if (has_row(0)) norm_weight_ = problem_.residual.norm_weight[row_ / 2];
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i) {
        const int token = token_of(group_of(i / 2), i % 2);
        if (is_wanted(token)) hidden_[i / 2][i % 2] = problem_.residual.hidden[index_of(token) / 2];
      }
    }
    if constexpr (ADAPTED) load_updates();
    if constexpr (SCALED) {
      for (int token = threadIdx.x; token < work_.tokens; token += kWarps * kWarpSize) {
        token_factors()[token] = problem_.token_data[work_.first_token + token];
      }
    }
    if constexpr (NORMED) {
      const int columns = problem_.pieces * kPieceColumns;
      inverse_rms<kWarps, TOKENS>(
          problem_.token_data + work_.first_token * (columns / kColumnsPerSquare), work_.tokens,
          columns, problem_.epsilon, warp_, token_factors());
    }
  }

  // `sums` are this warp's, over its `slice` of K, for the block's tiles from `first_tile` on.
  // None of the blocks may still use the memory under its inbox, and where K is split, the
  // warps have synchronized since load_operands.
  template <int kWarpTiles>
  DEVICE void finish(const float (&sums)[kWarpTiles][kTokenGroups][4], int first_tile, int slice,
                     Inbox& inbox) const {
    if constexpr (kSlices == 1) {
      static_assert(kWarpTiles == 1 && kWarpsPerTile == 1);
      finish_tile(sums[0]);
    } else {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
#pragma unroll
        for (int group = 0; group < SPLIT_K && group < kTokenGroups; ++group) {
          send(inbox, first_tile + tile, group, slice, sums[tile]);
        }
      }
      wait_for_delivery();
      add_and_store(inbox);
    }
  }

  // For a warp that has all the sums of its own tile.
  DEVICE void finish_tile(const float (&sums)[kTokenGroups][4]) const {
    if (is_partial()) {
#pragma unroll
      for (int group = 0; group < kTokenGroups; ++group) leave(group, sums[group]);
      return;
    }
    if constexpr (kStagesFactors) sync_threads<kWarps * kWarpSize>();
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) store(group, sums[group]);
    // The next job's factors take the place of these.
    if constexpr (kStagesFactors && STREAM_K) sync_threads<kWarps * kWarpSize>();
  }

  // Without a cluster, for a warp that has only the tokens from `first_group` on.
  template <int kWarpTiles, int kWarpGroups>
  DEVICE void finish_part(const float (&sums)[kWarpTiles][kWarpGroups][4], int first_tile,
                          int first_group, int slice, Inbox& inbox) const {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kWarpGroups; ++i) {
      const int tile = i / kWarpGroups, group = i % kWarpGroups;
      const auto [a, b, c, d] = sums[tile][group];
      const int fragment = (first_tile + tile) * kTokenGroups + first_group + group;
      inbox[fragment][slice][lane_index()] = {a, b, c, d};
    }
    sync_threads<kWarps * kWarpSize>();
    add_and_store(inbox);
  }

 private:
  DEVICE bool is_partial() const { return STREAM_K && slot_; }

  DEVICE void leave(int group, const float (&sums)[4]) const {
    const auto [a, b, c, d] = sums;
    if (group * 8 >= work_.tokens) return;
    slot_[(tile_ * kTokenGroups + group) * kWarpSize + lane_index()] = {a, b, c, d};
  }

  DEVICE int stored_row(int i) const {
    return work_.tiles_before * kTileRows + min(row_ + i, work_.rows - 1);
  }
  DEVICE bool has_row(int i) const {
    return int(tile_ / kWays) < work_.tiles && row_ + i < work_.rows;
  }

  // The warps of a tile take turns at those of its fragments that this block owns.
  DEVICE int group_of(int turn) const {
    const int first_owned =
        (work_.part_of_k + SPLIT_K - uint32(tile_ * kTokenGroups) % SPLIT_K) % SPLIT_K;
    const int place = kWarpsPerTile == 1 ? 0 : warp_ / TILES;
    return first_owned + place * SPLIT_K + turn * kGroupsPerTurn;
  }
  static DEVICE int token_of(int group, int i) { return group * 8 + lane_index() % 4 * 2 + i; }
  DEVICE bool is_wanted(int token) const {
    return warp_ < kWarpsPerTile * TILES && token < work_.tokens && has_row(0);
  }
  DEVICE uint64 index_of(int token) const {
    return uint64(work_.first_token + token) * problem_.width +
           problem_.shares[work_.part].first_column + row_;
  }

  DEVICE float up_of(const Adapter& adapter, int row, int turn) const {
    const int rank = turn * 4 + lane_index() % 4;
    if (rank >= adapter.rank) return 0.f;
    return adapter.up.at<Output>(uint64(stored_row(row)) * adapter.rank + rank);
  }

  DEVICE void load_updates() {
    const Adapter& adapter = problem_.parts[part_].adapter;
    const int lane = lane_index() % 4;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      constexpr int kTokens = TOKENS < 8 ? TOKENS : 8;
      const int first_token = group_of(turn) * 8;
      if (first_token >= work_.tokens) continue;
      float sums[kTokens][2] = {};
      const auto add = [&](int i, float even, float odd) {
        if (i * 4 + lane >= adapter.rank) return;
#pragma unroll
        for (int j = 0; j < kTokens; ++j) {
          const int token = work_.first_token + min(first_token + j, work_.tokens - 1);
          const float x =
              problem_.reduced[token * problem_.ranks + adapter.first_rank + i * 4 + lane];
          sums[j][0] += x * even, sums[j][1] += x * odd;
        }
      };
#pragma unroll
      for (int i = 0; i < kEarlyRanks; ++i) add(i, early_ups_[i][0], early_ups_[i][1]);
      for (int i = kEarlyRanks; i * 4 < adapter.rank; ++i) {
        add(i, up_of(adapter, 0, i), up_of(adapter, 1, i));
      }
#pragma unroll
      for (int j = 0; j < 2 * kTokens; ++j) {
        const float sum = sum_over_lanes<1, 4>(sums[j / 2][j % 2]);
        if (j / 4 == lane) updates_[turn][j / 2 % 2][j % 2] = sum;
      }
    }
  }

  static DEVICE float* token_factors() {
    __shared__ float factors[kTokenGroups * 8];
    return factors;
  }

#if SPLIT_K > 1
  // Counts the bytes that the other blocks send.
  static DEVICE Barrier& delivered() {
    __shared__ Barrier barrier;
    return barrier;
  }
#endif

  // Sends a tile's fragments that have the same owner: `first_group` and every SPLIT_K-th after it.
  DEVICE void send(Inbox& inbox, uint32 tile, int first_group, int slice,
                   const float (&sums)[kTokenGroups][4]) const {
    constexpr int kStride = kSlices * kWarpSize;
    const uint32 first = tile * kTokenGroups + first_group;
    float4* slots = &inbox[first / SPLIT_K][work_.part_of_k * kBlockSlices + slice][lane_index()];
#if SPLIT_K > 1
    if (const int owner = first % SPLIT_K; owner != work_.part_of_k) {
#pragma unroll
      for (int group = first_group; group < kTokenGroups; group += SPLIT_K) {
        send_to_block(cluster_rank(owner), slots, group / SPLIT_K * kStride, sums[group],
                      delivered());
      }
      return;
    }
#endif
#pragma unroll
    for (int group = first_group; group < kTokenGroups; group += SPLIT_K) {
      const auto [a, b, c, d] = sums[group];
      slots[group / SPLIT_K * kStride] = {a, b, c, d};
    }
  }

  DEVICE void wait_for_delivery() const {
    if constexpr (kBlockSlices > 1) sync_threads<kWarps * kWarpSize>();
#if SPLIT_K > 1
    delivered().wait(0);
#endif
  }

  DEVICE void add_and_store(const Inbox& inbox) const {
    if (warp_ >= kWarpsPerTile * TILES) return;
    const uint32 first = (tile_ * kTokenGroups + group_of(0)) / SPLIT_K;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int group = group_of(turn);
      if ((turn + 1) * kGroupsPerTurn > kTokenGroups && group >= kTokenGroups) break;
      const auto& parts = inbox[first + turn * kWarpsPerTile];
      float4 sum = parts[0][lane_index()];
#pragma unroll
      for (int slice = 1; slice < kSlices; ++slice) {
        const float4 part = parts[slice][lane_index()];
        sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
      }
      const float sums[] = {sum.x, sum.y, sum.z, sum.w};
      is_partial() ? leave(group, sums) : store(turn, sums);
    }
  }

  DEVICE float scale(float sum, float update, int token, int i) const {
    sum *= Format::kCorrection<Activation>;
    if constexpr (ADAPTED) sum = fmaf(sum, multipliers_[i], update);
    if constexpr (kStagesFactors) sum *= token_factors()[token];
    return fmaf(sum, ADAPTED ? 1.f : multipliers_[i], Output::widen(bias_[i]));
  }

  // Addresses and conditions count from the lane's first token, so that each is one instruction.
  DEVICE void store(int turn, const float (&sums)[4]) const {
    const int base_token = token_of(group_of(0), 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int offset = turn * kGroupsPerTurn * 8 + i, token = base_token + offset;
      float even = scale(sums[i], updates_[turn][i][0], token, 0);
      float odd = scale(sums[i + 2], updates_[turn][i][1], token, 1);
      if constexpr (RESIDUAL) {
        add_to_residual(token, hidden_[turn][i], even, odd);
        continue;
      }
      if constexpr (kPaired) {
        even = problem_.gate.join(even, __shfl_xor_sync(~0u, even, 16));
        odd = problem_.gate.join(odd, __shfl_xor_sync(~0u, odd, 16));
      }
      constexpr int kRowsPerOutput = GATED && !kPaired ? 2 : 1;
      uint16* y = problem_.y + index_of(base_token) / kRowsPerOutput;
      y += uint64(offset) * (uint32(problem_.width) / kRowsPerOutput);
      const bool has_results = has_row(0) && (!kPaired || lane_index() < 16);
      const bool is_stored = offset < (has_results ? work_.tokens - base_token : 0);
      if constexpr (GATED && !kPaired) {
        store_if(is_stored, y, uint16(Output::round(problem_.gate.join(even, odd), 0.f)));
      } else if constexpr (EVEN_ROWS) {
        store_if(is_stored, y, Output::round(even, odd));
      } else {
        store_if(is_stored, y, uint16(Output::round(even, 0.f)));
        store_if(is_stored && has_row(1), y + 1, uint16(Output::round(odd, 0.f)));
      }
    }
  }

  DEVICE void add_to_residual(int token, uint32 hidden, float even, float odd) const {
    const Residual& residual = problem_.residual;
    const uint64 index = index_of(token);
    float squares = 0.f;
    if (is_wanted(token))
      squares = residual.add<Output>(index / 2, hidden, norm_weight_, even, odd);
    squares = sum_over_lanes<4, kWarpSize>(squares);
    if (is_wanted(token) && lane_index() < 4) residual.squares[index / kColumnsPerSquare] = squares;
  }

  const Problem& problem_;
  const Work& work_;
  const uint32 warp_, tile_;
  float4* const slot_;
  int part_, row_;
  float multipliers_[2] = {1.f, 1.f};
  uint16 bias_[2] = {};
  uint32 hidden_[kTurns][2], norm_weight_;
  float early_ups_[kEarlyRanks][2], updates_[kTurns][2][2] = {};
};
