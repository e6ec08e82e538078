// The ring of stages in wgmma_gemm.cu, and the two threads that keep it full. One loads the
// weights, which do not depend on the previous kernel, and so never waits for that. The other loads
// x.
#pragma once

#include "common/ptx_hopper.cuh"
#include "gemm/epilogue.cuh"

constexpr int kConsumerWarps = TILES * K_SLICES;
constexpr int kStagePieces = PIECES * K_SLICES;
constexpr int kMaxStages = 16;

using BlockEpilogue = Epilogue<kConsumerWarps, K_SLICES>;
using Activations = uint16[kStagePieces / kPiecesPerRow][TOKENS][kPieceColumns];
using Weights = Piece<Format>[TILES][kStagePieces];
using WeightMaps = TensorMap[PARTS];
static_assert(sizeof(Weights) / kWays % 128 == 0, "TMA wants this alignment");

struct alignas(1024) Stage {
  Activations x;
  Weights weights;
};

// One more `emptied` than there are slots: it takes the release that precedes the first stage.
struct Barriers {
  Barrier has_weights[kMaxStages], has_x[kMaxStages], emptied[kMaxStages + 1];
  Barrier inboxes_free;  // of all the cluster's blocks

  // Counts a slot as filled and emptied on the first lap.
  DEVICE void skip(int slot) {
    has_weights[slot].arrive(), has_x[slot].arrive(), emptied[slot].arrive(kConsumerWarps);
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
      load(work, stage, next.slot, filled[next.slot]);
    }
    if (!span.advance()) return next.lap;
  }
}

DEVICE void produce_weights(Stage* ring, Barriers& barriers, const Problem& problem,
                            const Work& first, const BlockSpan& span, const WeightMaps& maps) {
  const uint64 policy = l2_policy(first.reads_weights_alone);
  const auto load = [&](const Work& work, int stage, int slot, Barrier& filled) {
    filled.arrive_and_expect(sizeof(Weights));
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      maps[work.part + way].load(ring[slot].weights[way * kTilesPerWay], stage * kStagePieces,
                                 work.first_stored_tile(), filled, policy);
    }
  };
  fill_ring(barriers.has_weights, barriers.emptied, problem, first, span, load);
}

DEVICE void produce_x(Stage* ring, Barriers& barriers, const Problem& problem, const Work& first,
                      const BlockSpan& span, const TensorMap& map) {
  const uint64 policy = l2_policy(false);
  const auto load = [&](const Work& work, int stage, int slot, Barrier& filled) {
    filled.arrive_and_expect(sizeof(Activations));
    wait_for_previous_kernel();  // this late, so that nothing else is left to do after it
    map.load(ring[slot].x, work.first_token, stage * (kStagePieces / kPiecesPerRow), filled,
             policy);
    if (!STREAM_K && stage + problem.lead + 1 >= span.end) let_next_kernel_start();
  };
  const int lap = fill_ring(barriers.has_x, barriers.emptied, problem, first, span, load);
  if constexpr (STREAM_K) let_next_kernel_start();
  if constexpr (SPLIT_K > 1) {
    const int slots = min(ceil_div(sizeof(BlockEpilogue::Inbox), sizeof(Stage)), problem.stages);
    barriers.emptied[slots - 1].wait(lap ^ 1);
#pragma unroll
    for (int rank = 0; rank < SPLIT_K; ++rank) arrive_in_block(rank, barriers.inboxes_free);
  }
}
