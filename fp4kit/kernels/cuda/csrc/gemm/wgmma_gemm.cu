// The GEMM on wgmma, for Hopper. Weights are the A operand, decoded into registers, and tokens the
// B operand, read from shared memory.
//
// A block multiplies TILES tiles of 16 rows by TOKENS tokens. Two producer threads keep a ring of
// stages full through TMA. Each consumer warp takes one tile and one slice of every
// stage; four warps make the warpgroup that a wgmma needs. The blocks of a cluster split K,
// or share x by multicast, or both.
//
//                   one stage, in pieces of 64 columns
//                  +-------------------+-------------------+
//     tiles 0..3   |    warpgroup 0    |    warpgroup 2    |
//     tiles 4..7   |    warpgroup 1    |    warpgroup 3    |
//                  +-------------------+-------------------+
//                     PIECES of slice 0   PIECES of slice 1
#include "gemm/wgmma_ring.cuh"

// Two batches of decoded weights take turns: one is multiplied while the other is decoded.
constexpr int kBatchesPerStage = PIECES * kMultipliesPerPiece / BATCH_STEPS;
static_assert(TILES % 4 == 0 && kBatchesPerStage % 2 == 0 && ROTATION == 0);
static_assert(PIECES == 1 || PIECES % 2 == 0, "or a block of 128 columns could start at any piece");
static_assert(!STREAM_K || K_SLICES == 1, "or the inbox would overlay the next job's stages");

// One warp's multiplies. The loop is bound by instruction issue, so it does little else.
class Multiplier {
 public:
  float sums[1][kTokenGroups][4] = {};

  DEVICE Multiplier(const Origin& origin, int slice)
      : reader_(origin.pair, origin.slot() * kStagePieces + slice * PIECES) {
    pin(sums);
  }

  // Starts the multiplies of `stage`, whose tokens `x` describes, and releases the stage before.
  DEVICE void start(const Stage& stage, uint64 x, Barrier& previous) {
    LaneWeights<Format, Activation> weights[PIECES];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      weights[piece] = reader_.read<Activation>(stage.weights[0] + piece);
    }
#pragma unroll
    for (int batch = 0; batch < kBatchesPerStage; ++batch) {
      const int first = batch * BATCH_STEPS;
      auto& a = decoded_[batch % 2];
#pragma unroll
      for (int i = first; i < first + BATCH_STEPS; ++i) {
        decode_operand(weights[i / kMultipliesPerPiece], i % kMultipliesPerPiece, a[i - first]);
      }
      pin(a);
      // A warp's pieces start at a multiple of PIECES, so an odd one continues its block.
      if constexpr (SumUnits<Format>::kChange) {
        if (first % (2 * kStepsPerPiece) == 0) change_units(weights[first / kStepsPerPiece]);
      }
      begin_wgmma_batch();
#pragma unroll
      for (int i = first; i < first + BATCH_STEPS; ++i) {
        const int offset = i / kMultipliesPerRow * sizeof(stage.x[0]) + i % kMultipliesPerRow * 32;
        wgmma(sums[0], a[i - first], x + offset / 16);
      }
      commit_wgmma_batch();
      wait_for_wgmma<1>();
      // Only now has the last multiply of the previous stage finished reading it.
      if (batch == 0 && elect_one()) previous.arrive();
    }
  }

  DEVICE void finish() {
    wait_for_wgmma<0>();
    pin(sums);
    units_.leave(sums[0]);
  }

 private:
  // The sums must be at rest for this. Other warpgroups have the tensor cores meanwhile.
  DEVICE void change_units(const LaneWeights<Format, Activation>& weights) {
    wait_for_wgmma<0>();
    pin(sums);
    units_.enter(weights, sums[0]);
    pin(sums);
  }

  Piece<Format>::Reader reader_;
  SumUnits<Format> units_;
  uint32 decoded_[2][BATCH_STEPS][4];
};

DEVICE void consume(Stage* ring, Barriers& barriers, const Problem& problem, Work work,
                    BlockSpan span, uint32 warp) {
  const int tile = warp % TILES, slice = warp / TILES;
  int slot = first_slot(problem, span), lap = 0;
  Barrier* previous = &barriers.emptied[kMaxStages];
  for (;; work = Work(problem, span.job())) {
    BlockEpilogue epilogue(problem, work, warp, span.slot());
    Multiplier multiplier(Origin(tile, Piece<Format>::pair_of_lane()), slice);
    wait_for_previous_kernel();
    epilogue.load_operands();

    int slots_left = slot + span.end - span.begin;
    // Not for loops: a path around them would make the compiler serialize the multiplies.
#pragma unroll 1
    do {
      const int slots = min(slots_left, problem.stages);
      uint64 x = swizzled_rows_descriptor(ring[slot].x[slice * PIECES / kPiecesPerRow]);
#pragma unroll 1
      do {
        barriers.has_weights[slot].wait(lap), barriers.has_x[slot].wait(lap);
        multiplier.start(ring[slot], x, *previous);
        previous = &barriers.emptied[slot];
        x += sizeof(Stage) / 16;
      } while (++slot != slots);
      if (!STREAM_K || slot == problem.stages) slot = 0, lap ^= 1;
    } while ((slots_left -= problem.stages) > 0);
    multiplier.finish();
    if (SPLIT_K > 1 && elect_one()) previous->arrive();
    if constexpr (SPLIT_K * K_SLICES > 1) sync_threads<kConsumerWarps * kWarpSize>();
    if constexpr (SPLIT_K > 1) barriers.inboxes_free.wait(0);
    epilogue.finish(multiplier.sums, tile, slice, *reinterpret_cast<BlockEpilogue::Inbox*>(ring));
    if (!span.advance()) break;
  }
}

struct Maps {
  TokenMaps x;
  WeightMaps weights;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    wgmma_gemm(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint8 memory[];
  __shared__ Barriers barriers;
  Stage* const ring = reinterpret_cast<Stage*>(memory);
  const int warp = warp_index();
  const BlockSpan span(problem);

  if (!GROUPED && warp == 0 && problem.prefetched) prefetch_weights(problem, span);
  if (warp == kConsumerWarps) {
    for (const TensorMap& map : maps.weights) map.prefetch();
    maps.x.stage.prefetch(), maps.x.short_row.prefetch();
  }
  // A warp sets up barriers one at a time, so all warps share that work.
  if (elect_one()) {
#pragma unroll 1
    for (int slot = warp; slot < problem.stages; slot += THREADS / kWarpSize) {
      barriers.init(slot);
      if (slot < first_slot(problem, span)) barriers.skip(slot);
    }
    if (warp == 0) barriers.emptied[kMaxStages].init(kConsumerWarps);
    if (SPLIT_K > 1 && warp == 1) barriers.inboxes_free.init(SPLIT_K);
    if (warp == 2) BlockEpilogue::expect_delivery();
    publish_barriers();
  }
  __syncthreads();
  const Work work(problem, span.job());
  if (work.tokens <= 0) return;
  if constexpr (SPLIT_K * MULTICAST > 1) arrive_in_cluster(), wait_for_cluster();

  if (warp >= kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == kConsumerWarps && elect_one()) {
      produce_weights(ring, barriers, problem, work, span, maps.weights);
    } else if (warp == kConsumerWarps + 1 && elect_one()) {
      produce_x(ring, barriers, problem, work, span, maps.x);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(ring, barriers, problem, work, span, warp);
  }
}
