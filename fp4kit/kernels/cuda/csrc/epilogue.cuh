// From the warps' partial sums to y: add up in a fixed order, scale, add the bias, round once.
//
// Sums travel as fragments of 16 rows by 8 tokens, laid out as the tensor cores leave them:
// lane 4g + t holds rows 2g and 2g + 1 of tokens 2t and 2t + 1. Each fragment has an owner among
// the blocks of the cluster. Every slice of K writes its part into the owner's shared memory,
// where one warp adds the parts up.
//
// If GATED, even rows are gates for the odd rows after them, and y has N / 2 columns.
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
  static_assert(kWarpsPerTile >= 1, "each tile needs a warp to finish it");

 public:
  // May overlay the main loop's buffers.
  using Inbox = float4[ceil_div(kFragments, SPLIT_K)][kSlices][kWarpSize];

  // Build it early, so that other work hides the latency of its loads.
  DEVICE Epilogue(const Problem& problem, const Work& work, int warp)
      : problem_(problem), work_(work), warp_(warp), tile_(warp % TILES) {
    row_ = (work.first_tile + tile_) * kTileRows + lane_index() / 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) multipliers_[i] = problem.multipliers[stored_row(i)];
#if SPLIT_K > 1
    if (threadIdx.x == 0) {
      delivered().init(1);
      publish_barriers();
    }
#endif
  }

  // Unlike the weights, the bias may come from the previous kernel: wait for that first.
  DEVICE void load_bias() {
    if (problem_.bias)
      bias_[0] = problem_.bias[stored_row(0)], bias_[1] = problem_.bias[stored_row(1)];
  }

  // `sums` are this warp's, over its `slice` of K, for the block's tiles from `first_tile` on.
  template <int kWarpTiles>
  DEVICE void finish(const float (&sums)[kWarpTiles][kTokenGroups][4], int first_tile, int slice,
                     Inbox& inbox) const {
    if constexpr (kSlices == 1) {
      static_assert(kWarpTiles == 1 && kWarpsPerTile == 1);
#pragma unroll
      for (int group = 0; group < kTokenGroups; ++group) store(group, sums[0][group]);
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
    return work_.tiles_before * kTileRows + min(row_ + i, problem_.rows - 1);
  }
  DEVICE bool has_row(int i) const { return tile_ < work_.tiles && row_ + i < problem_.rows; }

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

  // The warps of a tile take turns at those of its fragments that this block owns.
  DEVICE void add_and_store(const Inbox& inbox) const {
    constexpr int kStride = SPLIT_K * kWarpsPerTile;
    if (warp_ >= kWarpsPerTile * TILES) return;
    const uint32 first_fragment = tile_ * kTokenGroups;
    const int first_owned = (work_.rank + SPLIT_K - first_fragment % SPLIT_K) % SPLIT_K;
#pragma unroll
    for (int turn = 0; turn < ceil_div(kTokenGroups, kStride); ++turn) {
      const int group = first_owned + warp_ / TILES * SPLIT_K + turn * kStride;
      if (group >= kTokenGroups) break;
      float sums[4] = {};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const float4 part = inbox[(first_fragment + group) / SPLIT_K][slice][lane_index()];
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
      store(group, sums);
    }
  }

  DEVICE float scale(float sum, int i) const {
    return fmaf(sum * Format::kCorrection<Activation>, multipliers_[i],
                Activation::widen(bias_[i]));
  }

  // Comparisons, because fminf would turn a NaN into the limit.
  DEVICE float apply_gate(float gate, float up) const {
    const auto [sharpness, limit, shift] = problem_.gate;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return (up + shift) * __fdividef(gate, 1.f + __expf(-sharpness * gate));
  }

  DEVICE void store(int group, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = group * 8 + lane_index() % 4 * 2 + i;
      const float even = scale(sums[i], 0), odd = scale(sums[i + 2], 1);
      const uint64 index = uint64(work_.first_token + token) * problem_.rows + row_;
      if (token >= work_.tokens || !has_row(0)) continue;
      if constexpr (GATED) {
        problem_.y[index / 2] = Activation::round(apply_gate(even, odd), 0.f);
      } else if constexpr (EVEN_ROWS) {
        *reinterpret_cast<uint32*>(problem_.y + index) = Activation::round(even, odd);
      } else {
        problem_.y[index] = Activation::round(even, 0.f);
        if (has_row(1)) problem_.y[index + 1] = Activation::round(odd, 0.f);
      }
    }
  }

  const Problem& problem_;
  const Work& work_;
  const int warp_, tile_;
  int row_;
  float multipliers_[2];
  uint16 bias_[2] = {};
};
