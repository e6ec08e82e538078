// The GEMM on mma.sync for few tokens.
//
// A block multiplies TILES tiles of 16 rows by TOKENS tokens. Its warps split K, and each streams
// its own pieces through its own ring in shared memory, so no warp waits for another until the end.
//
//              K, in pieces of 64 columns
//             +----+----+----+----+----+----+--
//     tile 0  | w0 | w1 | w2 | w0 | w1 | w2 |       w: the warp that takes the piece
//     tile 1  | w0 | w1 | w2 | w0 | w1 | w2 |
//             +----+----+----+----+----+----+--
#include "gemm/epilogue.cuh"
#include "gemm/loaders.cuh"
#include "gemm/rotation.cuh"

constexpr int kSlices = K_SLICES * SPLIT_K;

using BlockEpilogue = Epilogue<K_SLICES, K_SLICES>;

struct Stage {
  Piece<Format> weights[TILES];
  Tokens x;
};

union Shared {
  Stage rings[K_SLICES][STAGES];
  BlockEpilogue::Inbox inbox;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE Piece<Format>::Reader reader_of(int tile) {
  const Origin origin(tile, Piece<Format>::pair_of_lane());
  return {origin.pair, origin.slot()};
}

// A stage in registers, so that its slot can be refilled before the arithmetic starts.
struct Operands {
  LaneWeights<Format, Activation> weights[TILES];
  uint32 x[kTokenGroups][kStepsPerPiece][2];

  // If paired, even and odd tiles are read differently.
  DEVICE Operands(Stage& stage, const Piece<Format>::Reader (&readers)[2]) {
    const int lane = lane_index();
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      weights[tile] = readers[tile % kWays].read<Activation>(stage.weights + tile / kWays);
    }
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      const int token = (group * 8 + lane % 8) % TOKENS;
      load_matrices(x[group][0], stage.x.chunk(token, lane / 8));
      load_matrices(x[group][2], stage.x.chunk(token, lane / 8 + 4));
    }
  }

  DEVICE void multiply(float (&sums)[TILES][kTokenGroups][4]) const {
#pragma unroll
    for (int step = 0; step < kStepsPerPiece; ++step) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        uint32 a[4];
        weights[tile].decode(step, a);
#pragma unroll
        for (int group = 0; group < kTokenGroups; ++group) {
          Activation::mma(sums[tile][group], a, x[group][step]);
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(K_SLICES* kWarpSize, BLOCKS_PER_SM)
    mma_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) uint8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work work(problem, Job::of_block());
  if (work.tokens <= 0) return;
  const int warp = warp_index();
  const int first_piece = work.part_of_k * K_SLICES + warp;
  Stage* ring = shared.rings[warp];
  WeightLoader<Format, kSlices> weights(ring->weights, problem, work, first_piece);
  TokenLoader<kSlices> tokens(ring->x, problem, work, first_piece);

  // The weights do not depend on the previous kernel, so they load while it still runs.
#pragma unroll
  for (int slot = 0; slot < EARLY_STAGES; ++slot) {
    if (first_piece + slot * kSlices < problem.pieces) weights.load(slot * sizeof(Stage));
  }
  BlockEpilogue epilogue(problem, work, warp);
  if (threadIdx.x == 0) BlockEpilogue::expect_delivery();
  const Piece<Format>::Reader readers[] = {reader_of(0), reader_of(kWays - 1)};
  const Rotation<Activation, ROTATION> rotation(problem.rotation);
  wait_for_previous_kernel();
  // From this piece on, the next kernel may start.
  const int handover = problem.pieces - (STAGES + problem.lead) * kSlices;
  if (first_piece >= handover) let_next_kernel_start();
#pragma unroll
  for (int slot = 0; slot < STAGES; ++slot) {
    if (first_piece + slot * kSlices < problem.pieces) {
      if (slot >= EARLY_STAGES) weights.load(slot * sizeof(Stage));
      tokens.load(slot * sizeof(Stage));
    }
    commit_copies();
  }
  epilogue.load_operands();

  float sums[TILES][kTokenGroups][4] = {};
  SumUnits<Format> units[TILES];
  int slot = 0;
#pragma unroll 1
  for (int piece = first_piece; piece < problem.pieces; piece += kSlices) {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    if (piece >= handover) let_next_kernel_start();
    Operands operands(ring[slot], readers);
    __syncwarp();
    if (piece + STAGES * kSlices < problem.pieces) {
      weights.load(slot * sizeof(Stage));
      tokens.load(slot * sizeof(Stage));
    }
    commit_copies();
#pragma unroll
    for (auto& group : operands.x) rotation.apply(group);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) units[tile].enter(operands.weights[tile], sums[tile]);
    operands.multiply(sums);
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) units[tile].leave(sums[tile]);
  sync_threads<K_SLICES * kWarpSize>();
#if SPLIT_K > 1
  arrive_in_cluster();
  wait_for_cluster();
#endif
  epilogue.finish(sums, 0, warp, shared.inbox);
}
