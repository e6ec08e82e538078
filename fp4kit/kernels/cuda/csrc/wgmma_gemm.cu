// The GEMM on wgmma, for Hopper. Weights are the A operand, decoded into registers, and tokens the
// B operand, read from shared memory.
//
// A block multiplies TILES tiles of 16 rows by TOKENS tokens. One producer thread keeps a ring of
// stages full through the copy engine. Each consumer warp takes one tile and one slice of every
// stage; four warps make the warpgroup that a wgmma needs. The blocks of a cluster split K.
//
//                   one stage, in pieces of 64 columns
//                  +-------------------+-------------------+
//     tiles 0..3   |    warpgroup 0    |    warpgroup 2    |
//     tiles 4..7   |    warpgroup 1    |    warpgroup 3    |
//                  +-------------------+-------------------+
//                     PIECES of slice 0   PIECES of slice 1
#include "epilogue.cuh"
#include "ptx_hopper.cuh"

constexpr int kConsumerWarps = TILES * K_SLICES;
constexpr int kStagePieces = PIECES * K_SLICES;
constexpr int kMaxStages = 16;

// Two batches of decoded weights take turns: one is multiplied while the other is decoded.
constexpr int kBatchesPerStage = PIECES * kStepsPerPiece / BATCH_STEPS;
static_assert(TILES % 4 == 0 && kBatchesPerStage % 2 == 0 && ROTATION == 0);

using BlockEpilogue = Epilogue<kConsumerWarps, K_SLICES>;
using Activations = uint16[kStagePieces][TOKENS][kPieceColumns];
using Weights = Piece<Format>[TILES][kStagePieces];
using WeightMaps = TensorMap[PARTS];
static_assert(sizeof(Weights) / kWays % 128 == 0, "the copy engine wants this alignment");

struct alignas(1024) Stage {
  Activations x;
  Weights weights;
};

struct Ring {
  Stage* stages;
  Barrier *filled, *emptied;
  int size;
  int slot = 0, lap = 0;

  DEVICE void advance() {
    if (++slot == size) slot = 0, lap ^= 1;
  }
};

// This block's stages, counted along K. The config leaves no block without one.
struct Span {
  int begin, end;

  DEVICE Span(const Problem& problem, const Work& work) {
    const int all = ceil_div(problem.pieces, kStagePieces);
    begin = work.rank * all / SPLIT_K;
    end = (work.rank + 1) * all / SPLIT_K;
  }
};

DEVICE void produce(Ring ring, const Problem& problem, const Work& work, const TensorMap& x,
                    const WeightMaps& weights) {
  const uint64 weight_policy = l2_policy(work.reads_weights_alone), x_policy = l2_policy(false);
  const auto load_weights = [&](int slot, int stage) {
    ring.filled[slot].arrive_and_expect(sizeof(Activations) + sizeof(Weights));
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      weights[work.part + way].load(ring.stages[slot].weights[way * kTilesPerWay],
                                    stage * kStagePieces, work.first_stored_tile(),
                                    ring.filled[slot], weight_policy);
    }
  };
  const auto load_activations = [&](int slot, int stage) {
    x.load(ring.stages[slot].x, work.first_token, stage * kStagePieces, ring.filled[slot],
           x_policy);
  };
  const Span span(problem, work);
  const int first_lap = min(span.end - span.begin, ring.size);

  // The weights do not depend on the previous kernel, so they load while it still runs.
#pragma unroll 1
  for (int slot = 0; slot < first_lap; ++slot) load_weights(slot, span.begin + slot);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int slot = 0; slot < first_lap; ++slot) load_activations(slot, span.begin + slot);

#pragma unroll 1
  for (int stage = span.begin + first_lap; stage < span.end; ++stage, ring.advance()) {
    ring.emptied[ring.slot].wait(ring.lap);
    load_weights(ring.slot, stage);
    load_activations(ring.slot, stage);
  }
}

DEVICE void consume(Ring ring, const Problem& problem, const Work& work, int warp) {
  const int tile = warp % TILES, slice = warp / TILES;
  const Origin origin(tile, Piece<Format>::pair_of_lane());
  const Span span(problem, work);
  BlockEpilogue epilogue(problem, work, warp);
  wait_for_previous_kernel();
  epilogue.load_operands();

  float sums[1][kTokenGroups][4] = {};
  uint32 decoded[2][BATCH_STEPS][4];
  int previous_slot = -1, index = span.begin;
  pin(sums);
  // Not a for loop: a path around it would make the compiler serialize the multiplies.
#pragma unroll 1
  do {
    // The next kernel's first loads should follow our last ones, not compete with them.
    if (index + ring.size >= span.end) let_next_kernel_start();
    ring.filled[ring.slot].wait(ring.lap);
    const Stage& stage = ring.stages[ring.slot];
    const uint64 x = swizzled_rows_descriptor(stage.x[slice * PIECES]);
    LaneWeights<Format> weights[PIECES];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      weights[piece] = stage.weights[origin.slot()][slice * PIECES + piece].share_of(origin.pair);
    }
#pragma unroll
    for (int batch = 0; batch < kBatchesPerStage; ++batch) {
      const int piece = batch * BATCH_STEPS / kStepsPerPiece;
      const int first_step = batch * BATCH_STEPS % kStepsPerPiece;
      auto& a = decoded[batch % 2];
#pragma unroll
      for (int i = 0; i < BATCH_STEPS; ++i) weights[piece].decode<Activation>(first_step + i, a[i]);
      pin(a);
      begin_wgmma_batch();
#pragma unroll
      for (int i = 0; i < BATCH_STEPS; ++i) {
        wgmma(sums[0], a[i], x + (piece * sizeof(stage.x[0]) + (first_step + i) * 32) / 16);
      }
      commit_wgmma_batch();
      wait_for_wgmma<1>();
      // Only now has the last multiply of the previous stage finished reading it.
      if (batch == 0 && previous_slot >= 0 && lane_index() == 0) {
        ring.emptied[previous_slot].arrive();
      }
    }
    previous_slot = ring.slot;
    ring.advance();
  } while (++index < span.end);
  wait_for_wgmma<0>();
  pin(sums);
  epilogue.finish(sums, tile, slice, *reinterpret_cast<BlockEpilogue::Inbox*>(ring.stages));
}

struct Maps {
  TensorMap x;
  WeightMaps weights;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    wgmma_gemm(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint8 memory[];
  __shared__ Barrier filled[kMaxStages], emptied[kMaxStages];
  const Ring ring{reinterpret_cast<Stage*>(memory), filled, emptied, problem.stages};
  const int warp = warp_index();

  if (warp == kConsumerWarps) {
    for (const TensorMap& map : maps.weights) map.prefetch();
    maps.x.prefetch();
  }
  if (threadIdx.x < ring.size) {
    filled[threadIdx.x].init(1);
    emptied[threadIdx.x].init(kConsumerWarps);
    publish_barriers();
  }
  __syncthreads();
  const Work work(problem);
  if (work.tokens <= 0) return;

  if (warp >= kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<24>();
    if (warp == kConsumerWarps && elect_one()) produce(ring, problem, work, maps.x, maps.weights);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(ring, problem, work, warp);
  }
}
