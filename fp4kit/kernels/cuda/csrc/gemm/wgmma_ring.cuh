// The ring of stages in wgmma_gemm.cu, and the two threads that keep it full. One loads the
// weights, which do not depend on the previous kernel, and so never waits for that. The other loads
// x.
#pragma once

#include "common/ptx_hopper.cuh"
#include "gemm/epilogue.cuh"

constexpr int kConsumerWarps = TILES * K_SLICES;
constexpr int kStagePieces = PIECES * K_SLICES;
constexpr int kStageRows = kStagePieces / kPiecesPerRow;  // of each token
constexpr int kMaxStages = 16;

using BlockEpilogue = Epilogue<kConsumerWarps, K_SLICES>;
using Activations = uint16[kStageRows][TOKENS][kPieceColumns];
using Weights = Piece<Format>[TILES][kStagePieces];

// TMA is slow to fill in what lies past the last token, so a short block has a box of its own.
// Its other rows keep stale bytes. Each reaches only its own token's sums, which are never stored.
struct TokenMaps {
  TensorMap stage, short_row;
};
using WeightMaps = TensorMap[PARTS];
static_assert(sizeof(Weights) / kWays % 128 == 0, "TMA wants this alignment");

struct alignas(1024) Stage {
  Activations x;
  Weights weights;
};

// One more `emptied` than there are slots: it takes the release that precedes the first stage.
struct Barriers {
  Barrier has_weights[kMaxStages], has_x[kMaxStages], emptied[kMaxStages + 1];
  Barrier inboxes_free;  // of all the blocks that split K
#if MULTICAST > 1
  Barrier pair_is_ready[kMaxStages];  // the second block's slot is free for x
#endif

  DEVICE void init(int slot) {
    has_weights[slot].init(1), has_x[slot].init(1), emptied[slot].init(kConsumerWarps);
#if MULTICAST > 1
    pair_is_ready[slot].init(1);
#endif
  }

  // Counts a slot as filled and emptied on the first lap.
  DEVICE void skip(int slot) {
    has_weights[slot].arrive(), has_x[slot].arrive(), emptied[slot].arrive(kConsumerWarps);
#if MULTICAST > 1
    pair_is_ready[slot].arrive();
#endif
  }
};

using BlockSpan = Span<kStagePieces>;

// In a cluster the first lap round the ring is the short one, so the last stage lies in the last
// slot. An inbox that overlays only the first slots is then free before the main loop ends.
DEVICE int first_slot(const Problem& problem, const BlockSpan& span) {
  return SPLIT_K == 1 ? 0 : problem.stages - 1 - uint32(span.end - span.begin - 1) % problem.stages;
}

// A stage is released only once the next has arrived, so several need at least two slots.
struct Cursor {
  int slot, lap = 0;

  DEVICE void advance(int slots) {
    if (++slot == slots) slot = 0, lap ^= 1;
  }
};

// Calls `load` for each of the block's stages once its slot is free, and returns the last lap.
template <class Load>
DEVICE int fill_ring(Barrier* filled, Barrier* emptied, const Problem& problem, Work work,
                     BlockSpan span, Load load) {
  Cursor oldest{first_slot(problem, span)}, next = oldest;
  for (int count = 0;; work = Work(problem, span.job())) {
#pragma unroll 1
    for (int stage = span.begin; stage < span.end; ++stage, ++count, next.advance(problem.stages)) {
      if (count >= problem.in_flight) {
        // More requests at once would only queue up in front of x's, or another block's first.
        filled[oldest.slot].wait(oldest.lap);
        oldest.advance(problem.stages);
        emptied[next.slot].wait(next.lap ^ 1);  // passes at once on the first lap
      }
      load(work, stage, next, filled[next.slot]);
    }
    if (!span.advance()) return next.lap;
  }
}

// Requests each tile's first pieces before the barriers and the tensor maps are ready. Each lane of
// a warp takes a tile.
DEVICE void prefetch_weights(const Problem& problem, const BlockSpan& span) {
  const Work work(problem, span.job());
  const int way = lane_index() / kTilesPerWay, tile = lane_index() % kTilesPerWay;
  const int first = span.begin * kStagePieces, end = min(span.end * kStagePieces, problem.pieces);
  if (way >= kWays || tile >= work.tiles) return;
  const Piece<Format>* row = problem.parts[work.part + way].weights +
                             uint64(work.first_stored_tile() + tile) * problem.pieces;
  prefetch_range_to_l2(row + first, min(problem.prefetched, end - first) * sizeof(*row));
}

DEVICE void produce_weights(Stage* ring, Barriers& barriers, const Problem& problem,
                            const Work& first, const BlockSpan& span, const WeightMaps& maps) {
  const uint64 policy = l2_policy(first.reads_weights_alone);
  const auto load = [&](const Work& work, int stage, Cursor next, Barrier& filled) {
    filled.arrive_and_expect(sizeof(Weights));
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      maps[work.part + way].load(ring[next.slot].weights[way * kTilesPerWay], stage * kStagePieces,
                                 work.first_stored_tile(), filled, policy);
    }
  };
  fill_ring(barriers.has_weights, barriers.emptied, problem, first, span, load);
}

DEVICE void produce_x(Stage* ring, Barriers& barriers, const Problem& problem, const Work& first,
                      const BlockSpan& span, const TokenMaps& maps) {
  const uint64 policy = l2_policy(false);
  const auto load = [&](const Work& work, int stage, Cursor next, Barrier& filled) {
    const bool is_short = !GROUPED && work.tokens < TOKENS;
    filled.arrive_and_expect((is_short ? work.tokens : TOKENS) * (sizeof(Activations) / TOKENS));
#if MULTICAST > 1
    // The second block says that its slot is free. The first waits for that, and loads for both.
    if (place_in_pair()) {
      arrive_in_block(work.part_of_k, barriers.pair_is_ready[next.slot]);
    } else {
      barriers.pair_is_ready[next.slot].wait(next.lap);
    }
#endif
    const auto copy = [&](const TensorMap& map, int row) {
      void* target = ring[next.slot].x[row];
      row += stage * kStageRows;
      if constexpr (MULTICAST == 1) return map.load(target, work.first_token, row, filled, policy);
      const uint16 both_ranks = (1 << SPLIT_K | 1) << work.part_of_k;
      map.multicast(target, work.first_token, row, filled, both_ranks);
    };
    const bool hands_over = !STREAM_K && stage + problem.lead + 1 >= span.end;
    // This late, so that nothing else is left to do after it.
    if (place_in_pair() == 0 || hands_over) wait_for_previous_kernel();
    if (place_in_pair() == 0) {
      if (is_short) {
#pragma unroll
        for (int row = 0; row < kStageRows; ++row) copy(maps.short_row, row);
      } else {
        copy(maps.stage, 0);
      }
    }
    if (hands_over) let_next_kernel_start();
  };
  const int lap = fill_ring(barriers.has_x, barriers.emptied, problem, first, span, load);
  if constexpr (STREAM_K) wait_for_previous_kernel(), let_next_kernel_start();
  if constexpr (SPLIT_K > 1) {
    const int slots = min(ceil_div(sizeof(BlockEpilogue::Inbox), sizeof(Stage)), problem.stages);
    barriers.emptied[slots - 1].wait(lap ^ 1);
#pragma unroll
    for (int rank = 0; rank < SPLIT_K; ++rank)
      arrive_in_block(cluster_rank(rank), barriers.inboxes_free);
  }
}
