// The ring of stages in wgmma_gemm.cu, and the one thread that keeps it full.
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
  Barrier filled[kMaxStages], emptied[kMaxStages + 1];

  // Counts a slot as filled and emptied on the first lap.
  DEVICE void skip(int slot) { filled[slot].arrive(), emptied[slot].arrive(kConsumerWarps); }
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

DEVICE void produce(Stage* ring, Barriers& barriers, const Problem& problem, Work work,
                    BlockSpan span, const TensorMap& x, const WeightMaps& weights) {
  const uint64 weight_policy = l2_policy(work.reads_weights_alone), x_policy = l2_policy(false);
  const auto load_weights = [&](int slot, int stage) {
    barriers.filled[slot].arrive_and_expect(sizeof(Activations) + sizeof(Weights));
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      weights[work.part + way].load(ring[slot].weights[way * kTilesPerWay], stage * kStagePieces,
                                    work.first_stored_tile(), barriers.filled[slot], weight_policy);
    }
  };
  const int early = min(span.end - span.begin, problem.in_flight);
  Cursor oldest{first_slot(problem, span)}, next = oldest;

  // The weights do not depend on the previous kernel, so they load while it still runs.
#pragma unroll 1
  for (int i = 0; i < early; ++i, next.advance(problem.stages)) {
    load_weights(next.slot, span.begin + i);
  }
  wait_for_previous_kernel();

  next = oldest;
  for (int count = 0;; work = Work(problem, span.job())) {
#pragma unroll 1
    for (int stage = span.begin; stage < span.end; ++stage, ++count, next.advance(problem.stages)) {
      if (count >= early) {
        // More requests at once would only queue up in front of another block's first.
        if (!STREAM_K || count >= problem.in_flight) {
          barriers.filled[oldest.slot].wait(oldest.lap);
          oldest.advance(problem.stages);
        }
        barriers.emptied[next.slot].wait(next.lap ^ 1);  // passes at once on the first lap
        load_weights(next.slot, stage);
      }
      x.load(ring[next.slot].x, work.first_token, stage * (kStagePieces / kPiecesPerRow),
             barriers.filled[next.slot], x_policy);
      if (!STREAM_K && stage + problem.lead + 1 >= span.end) let_next_kernel_start();
    }
    if (!span.advance()) break;
  }
  if constexpr (STREAM_K) let_next_kernel_start();
  if constexpr (SPLIT_K > 1) {
    // This thread's exit tells the cluster that the inbox is free.
    const int slots = min(ceil_div(sizeof(BlockEpilogue::Inbox), sizeof(Stage)), problem.stages);
    barriers.emptied[slots - 1].wait(next.lap ^ 1);
  }
}
