// From the warps' partial sums to y: add up in a fixed order, scale, add the bias, round once.
//
// Sums travel as fragments of 16 rows by 8 tokens, laid out as the tensor cores leave them:
// lane 4g + t holds rows 2g and 2g + 1 of tokens 2t and 2t + 1. Each fragment has an owner among
// the blocks of the cluster. Every slice of K writes its part into the owner's shared memory,
// where one warp adds the parts up.
#pragma once

#include "problem.cuh"
#if SPLIT_K > 1
#include "ptx_hopper.cuh"
#endif

// kWarps warps take part. Within the block they cut K into kBlockSlices.
template <int kWarps, int kBlockSlices>
class Epilogue {
  static constexpr int kSlices = kBlockSlices * SPLIT_K;
  static constexpr int kFragments = TILES * kTokenGroups;
  static constexpr int kWarpsPerTile = kWarps / TILES;
  static constexpr int kTurns = ceil_div(kTokenGroups, SPLIT_K* kWarpsPerTile);
  // Whether the tokens' factors wait in shared memory, which has little room beside the ring.
  static constexpr bool kStagesFactors = NORMED || (SCALED && TOKENS <= 128);
  static_assert(kWarpsPerTile >= 1, "each tile needs a warp to finish it");

 public:
  // May overlay the main loop's buffers.
  using Inbox = float4[ceil_div(kFragments, SPLIT_K)][kSlices][kWarpSize];

  // Build it early, so that other work hides the latency of its loads.
  DEVICE Epilogue(const Problem& problem, const Work& work, int warp)
      : problem_(problem), work_(work), warp_(warp), tile_(warp % TILES) {
    const Origin origin(tile_, lane_index() / 4);
    part_ = work.part + origin.way;
    row_ = (work.first_tile + origin.tile) * kTileRows + 2 * origin.pair;
    if constexpr (Format::kHasMultipliers) {
#pragma unroll
      for (int i = 0; i < 2; ++i) multipliers_[i] = problem.parts[part_].multipliers[stored_row(i)];
    }
#if SPLIT_K > 1
    if (threadIdx.x == 0) {
      delivered().init(1);
      publish_barriers();
    }
#endif
  }

  // Unlike the weights, these may come from the previous kernel: wait for that first.
  DEVICE void load_operands() {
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
    if constexpr (SCALED && kStagesFactors) {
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
  template <int kWarpTiles>
  DEVICE void finish(const float (&sums)[kWarpTiles][kTokenGroups][4], int first_tile, int slice,
                     Inbox& inbox) const {
    if constexpr (kSlices == 1) {
      static_assert(kWarpTiles == 1 && kWarpsPerTile == 1);
      if constexpr (kStagesFactors) sync_threads<kWarps * kWarpSize>();
#pragma unroll
      for (int group = 0; group < kTokenGroups; ++group) store(group, group, sums[0][group]);
    } else {
      wait_until_inboxes_are_free();
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
#pragma unroll
        for (int group = 0; group < kTokenGroups; ++group) {
          send(inbox, (first_tile + tile) * kTokenGroups + group, slice, sums[tile][group]);
        }
      }
      wait_for_delivery();
      add_and_store(inbox);
    }
  }

 private:
  DEVICE int stored_row(int i) const {
    return work_.tiles_before * kTileRows + min(row_ + i, work_.rows - 1);
  }
  DEVICE bool has_row(int i) const { return tile_ / kWays < work_.tiles && row_ + i < work_.rows; }

  // The warps of a tile take turns at those of its fragments that this block owns.
  DEVICE int group_of(int turn) const {
    const int first_owned =
        (work_.rank + SPLIT_K - uint32(tile_ * kTokenGroups) % SPLIT_K) % SPLIT_K;
    return first_owned + (warp_ / TILES + turn * kWarpsPerTile) * SPLIT_K;
  }
  static DEVICE int token_of(int group, int i) { return group * 8 + lane_index() % 4 * 2 + i; }
  DEVICE bool is_wanted(int token) const {
    return warp_ < kWarpsPerTile * TILES && token < work_.tokens && has_row(0);
  }
  DEVICE uint64 index_of(int token) const {
    return uint64(work_.first_token + token) * problem_.width +
           problem_.shares[work_.part].first_column + row_;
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

  DEVICE void wait_until_inboxes_are_free() const {
    sync_threads<kWarps * kWarpSize>();
#if SPLIT_K > 1
    sync_cluster();
#endif
  }

  DEVICE void send(Inbox& inbox, uint32 fragment, int slice, const float* sums) const {
    float4* slot = &inbox[fragment / SPLIT_K][work_.rank * kBlockSlices + slice][lane_index()];
#if SPLIT_K > 1
    if (const int owner = fragment % SPLIT_K; owner != work_.rank) {
      return send_to_block(owner, slot, sums, delivered());
    }
#endif
    *slot = {sums[0], sums[1], sums[2], sums[3]};
  }

  DEVICE void wait_for_delivery() const {
    sync_threads<kWarps * kWarpSize>();
#if SPLIT_K > 1
    if (threadIdx.x == 0) {
      const int owned = ceil_div(kFragments - work_.rank, SPLIT_K);
      delivered().arrive_and_expect(owned * (kSlices - kBlockSlices) * kWarpSize * sizeof(float4));
    }
    delivered().wait(0);
#endif
  }

  DEVICE void add_and_store(const Inbox& inbox) const {
    if (warp_ >= kWarpsPerTile * TILES) return;
    const uint32 first_fragment = tile_ * kTokenGroups;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int group = group_of(turn);
      if (group >= kTokenGroups) break;
      float sums[4] = {};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const float4 part = inbox[(first_fragment + group) / SPLIT_K][slice][lane_index()];
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
      store(turn, group, sums);
    }
  }

  DEVICE float scale(float sum, int token, int i) const {
    sum *= Format::kCorrection<Activation>;
    if constexpr (kStagesFactors) {
      sum *= token_factors()[token];
    } else if constexpr (SCALED) {
      sum *= problem_.token_data[work_.first_token + min(token, work_.tokens - 1)];
    }
    return fmaf(sum, multipliers_[i], Output::widen(bias_[i]));
  }

  // Comparisons, because fminf would turn a NaN into the limit.
  DEVICE float apply_gate(float gate, float up) const {
    const auto [sharpness, limit, shift] = problem_.gate;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return (up + shift) * __fdividef(gate, 1.f + __expf(-sharpness * gate));
  }

  DEVICE void store(int turn, int group, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = token_of(group, i);
      float even = scale(sums[i], token, 0), odd = scale(sums[i + 2], token, 1);
      const uint64 index = index_of(token);
      if constexpr (RESIDUAL) {
        add_to_residual(token, hidden_[turn][i], even, odd);
        continue;
      }
      if constexpr (kPaired) {
        even = apply_gate(even, __shfl_xor_sync(~0u, even, 16));
        odd = apply_gate(odd, __shfl_xor_sync(~0u, odd, 16));
        if (lane_index() >= 16) continue;
      }
      if (token >= work_.tokens || !has_row(0)) continue;
      if constexpr (GATED && !kPaired) {
        problem_.y[index / 2] = Output::round(apply_gate(even, odd), 0.f);
      } else if constexpr (EVEN_ROWS) {
        *reinterpret_cast<uint32*>(problem_.y + index) = Output::round(even, odd);
      } else {
        problem_.y[index] = Output::round(even, 0.f);
        if (has_row(1)) problem_.y[index + 1] = Output::round(odd, 0.f);
      }
    }
  }

  DEVICE void add_to_residual(int token, uint32 hidden, float even, float odd) const {
    const Residual& residual = problem_.residual;
    const uint64 index = index_of(token);
    float squares = 0.f;
    if (is_wanted(token))
      squares = residual.add<Activation>(index / 2, hidden, norm_weight_, even, odd);
    squares = sum_over_lanes<4, kWarpSize>(squares);
    if (is_wanted(token) && lane_index() < 4) residual.squares[index / kColumnsPerSquare] = squares;
  }

  const Problem& problem_;
  const Work& work_;
  const int warp_, tile_;
  int part_, row_;
  float multipliers_[2] = {1.f, 1.f};
  uint16 bias_[2] = {};
  uint32 hidden_[kTurns][2], norm_weight_;
};
