// The GEMM on mma.sync for many tokens, on GPUs without wgmma.
//
// A block multiplies TILES tiles of 16 rows by TOKENS tokens. All its warps fill one ring in shared
// memory, so a token is loaded once for all the tiles. A warp takes two tiles, which halves its
// reads of the tokens, and either one of two slices of each stage or half of the tokens.
//
//                    slice 0, or tokens 0..63   slice 1, or tokens 64..127
//                  +--------------------------+--------------------------+
//     tiles 0, 1   |          warp 0          |          warp 2          |
//     tiles 2, 3   |          warp 1          |          warp 3          |
//                  +--------------------------+--------------------------+
#include "gemm/epilogue.cuh"
#include "gemm/loaders.cuh"

constexpr int kWarps = TILES, kThreads = kWarps * kWarpSize, kWarpTiles = 2;
constexpr int kWarpGroups = kTokenGroups * K_SLICES / 2, kStagePieces = PIECES * K_SLICES;
static_assert(K_SLICES <= 2 && SPLIT_K == 1 && PIECES % kPiecesPerRow == 0 && ROTATION == 0);

using BlockEpilogue = Epilogue<kWarps, K_SLICES>;
using BlockSpan = Span<kStagePieces>;

struct Stage {
  Tokens x[kStagePieces / kPiecesPerRow];
  Piece<Format> weights[TILES][kStagePieces];
};

union Shared {
  Stage ring[STAGES];
  BlockEpilogue::Inbox inbox;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A thread's part in filling the ring. Each warp loads one tile, and all share the tokens.
class StageLoader {
  static constexpr int kPieceChunks = sizeof(Piece<Format>) / sizeof(uint4);
  static constexpr int kTokensPerCopy = kThreads / kChunksPerRow;
  static_assert(kTokensPerCopy % 8 == 0, "so that a thread's copies share their swizzle");

 public:
  DEVICE StageLoader(Stage& stage, const Problem& problem, const Work& work, int warp)
      : pieces_(problem.pieces), rows_(ceil_div(pieces_, kPiecesPerRow)) {
    const int tile = warp % kTilesPerWay, token = threadIdx.x / kChunksPerRow;
    const Piece<Format>* weights = problem.parts[work.part + warp / kTilesPerWay].weights +
                                   uint64(work.first_stored_tile() + tile) * pieces_;
    weights_ = {&weights->codes[lane_index()], &stage.weights[warp]->codes[lane_index()]};
    chunks_ = tile < work.tiles ? pieces_ * kPieceChunks - lane_index() : 0;

    const int chunk = threadIdx.x % kChunksPerRow;
    const uint16* x = problem.x + uint64(work.first_token + token) * rows_ * kPieceColumns;
    x_ = {x + chunk * 8, stage.x->chunk(token, chunk)};
    tokens_left_ = work.tokens - token;
  }

  DEVICE void load_weights(int slot, int stage) const {
    constexpr int kChunks = kStagePieces * kPieceChunks;
    const uint8* source = weights_.source + stage * kChunks * sizeof(uint4);
    const int left = min(chunks_ - stage * kChunks, kChunks - lane_index());
#pragma unroll
    for (int i = 0; i < kChunks; i += kWarpSize) {
      const int offset = i * sizeof(uint4);
      copy_async(weights_.target + slot * sizeof(Stage) + offset, source + offset, i < left);
    }
  }

  DEVICE void load_tokens(int slot, int stage) const {
    constexpr int kRows = kStagePieces / kPiecesPerRow, kRowBytes = sizeof(Tokens::rows[0]);
#pragma unroll
    for (int token = 0; token < TOKENS; token += kTokensPerCopy) {
      const uint8* source = x_.source + uint32(token * rows_ + stage * kRows) * kRowBytes;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        copy_async(x_.target + slot * sizeof(Stage) + (row * TOKENS + token) * kRowBytes,
                   source + row * kRowBytes,
                   token < tokens_left_ && (row == 0 || stage * kRows + row < rows_));
      }
    }
  }

 private:
  const int pieces_, rows_;
  Route weights_, x_;
  int chunks_, tokens_left_;
};

// One warp's multiplies.
class Multiplier {
 public:
  const int first_tile, slice, first_group;
  float sums[kWarpTiles][kWarpGroups][4] = {};

  DEVICE Multiplier(uint32 warp)
      : first_tile(warp * kWarpTiles % TILES),
        slice(K_SLICES > 1 ? warp * kWarpTiles / TILES : 0),
        first_group(K_SLICES > 1 ? 0 : warp * kWarpTiles / TILES * kWarpGroups),
        readers_{reader_of(0), reader_of(1)} {}

  DEVICE void multiply(Stage& stage, int pieces_left) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (kStagePieces > 1 && slice * PIECES + piece >= pieces_left) break;
      LaneWeights<Format, Activation> weights[kWarpTiles];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        weights[tile] = readers_[tile].read<Activation>(stage.weights[0] + piece);
        units_[tile].enter(weights[tile], sums[tile]);
      }
      Tokens& x = stage.x[slice * (PIECES / kPiecesPerRow) + piece / kPiecesPerRow];
#pragma unroll
      for (int i = 0; i < kMultipliesPerPiece; ++i) {
        uint32 a[kWarpTiles][4];
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile) decode_operand(weights[tile], i, a[tile]);
        multiply_groups(a, x, (piece * kMultipliesPerPiece + i) % kMultipliesPerRow);
      }
    }
  }

  DEVICE void finish() {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) units_[tile].leave(sums[tile]);
  }

 private:
  DEVICE Piece<Format>::Reader reader_of(int tile) const {
    const Origin origin(first_tile + tile, Piece<Format>::pair_of_lane());
    return {origin.pair, origin.slot() * kStagePieces + slice * PIECES};
  }

  // One load brings the B operands of two groups of tokens.
  DEVICE void multiply_groups(const uint32 (&a)[kWarpTiles][4], Tokens& x, int multiply) {
    const int lane = lane_index(), token = (first_group + lane / 16) * 8 + lane % 8;
    const uint4* chunk = x.chunk(token, 2 * multiply + lane / 8 % 2);
#pragma unroll
    for (int group = 0; group < kWarpGroups; group += 2) {
      uint32 b[2][2];
      load_matrices(b[0], chunk + group * 8 * kChunksPerRow);
#pragma unroll
      for (int i = 0; i < 2 * kWarpTiles; ++i) {
#if FP8_INPUT
        Format::Narrow::mma(sums[i / 2][group + i % 2], a[i / 2], b[i % 2]);
#else
        Activation::mma(sums[i / 2][group + i % 2], a[i / 2], b[i % 2]);
#endif
      }
    }
  }

  static_assert(kWarpGroups % 2 == 0);
  const Piece<Format>::Reader readers_[kWarpTiles];
  SumUnits<Format> units_[kWarpTiles];
};

DEVICE void run_job(Shared& shared, const Problem& problem, const BlockSpan& span) {
  const Work work(problem, span.job());
  if (work.tokens <= 0) return;
  const int warp = warp_index();
  const StageLoader loader(*shared.ring, problem, work, warp);

  // The weights do not depend on the previous kernel, so they load while it still runs.
#pragma unroll
  for (int slot = 0; slot < STAGES - 1; ++slot) {
    if (span.begin + slot < span.end) loader.load_weights(slot, span.begin + slot);
  }
  BlockEpilogue epilogue(problem, work, warp, span.slot());
  Multiplier multiplier(warp);
  wait_for_previous_kernel();
#pragma unroll
  for (int slot = 0; slot < STAGES - 1; ++slot) {
    if (span.begin + slot < span.end) loader.load_tokens(slot, span.begin + slot);
    commit_copies();
  }
  epilogue.load_operands();

  int slot = 0, free_slot = STAGES - 1;
#pragma unroll 1
  for (int stage = span.begin; stage < span.end; ++stage) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    if (const int ahead = stage + STAGES - 1; ahead < span.end) {
      loader.load_weights(free_slot, ahead);
      loader.load_tokens(free_slot, ahead);
    }
    commit_copies();
    multiplier.multiply(shared.ring[slot], problem.pieces - stage * kStagePieces);
    free_slot = slot, slot = slot + 1 == STAGES ? 0 : slot + 1;
  }
  multiplier.finish();
  if (!BlockSpan(span).advance()) let_next_kernel_start();
  __syncthreads();
  epilogue.finish_part(multiplier.sums, multiplier.first_tile, multiplier.first_group,
                       multiplier.slice, shared.inbox);
  if constexpr (STREAM_K) __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    tiled_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) uint8 memory[];
  BlockSpan span(problem);
  do run_job(*reinterpret_cast<Shared*>(memory), problem, span);
  while (span.advance());
}
