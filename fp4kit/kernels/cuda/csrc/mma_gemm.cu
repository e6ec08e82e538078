// The GEMM on mma.sync: Hopper's kernel for few tokens, and the only one on other GPUs.
//
// A block multiplies TILES tiles of 16 rows by TOKENS tokens. Its warps split K, and each streams
// its own pieces through its own ring in shared memory, so no warp waits for another until the end.
//
//              K, in pieces of 64 columns
//             +----+----+----+----+----+----+--
//     tile 0  | w0 | w1 | w2 | w0 | w1 | w2 |       w: the warp that takes the piece
//     tile 1  | w0 | w1 | w2 | w0 | w1 | w2 |
//             +----+----+----+----+----+----+--
#include "epilogue.cuh"

constexpr int kSlices = K_SLICES * SPLIT_K;
constexpr int kChunksPerToken = kPieceColumns * sizeof(uint16) / sizeof(uint4);

using BlockEpilogue = Epilogue<K_SLICES, K_SLICES>;

struct Stage {
  Piece<Format> weights[TILES];
  uint4 x[TOKENS][kChunksPerToken];

  // Swizzled, so that a column of chunks spans all banks.
  DEVICE uint4* chunk(int token, int index) { return &x[token][index ^ (token % 8)]; }
};

union Shared {
  Stage rings[K_SLICES][STAGES];
  BlockEpilogue::Inbox inbox;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A lane's part in filling its warp's ring. Each load moves on to the warp's next piece.
// Tiles and tokens past the end are not loaded: their sums are garbage that is never stored.
class Loader {
  static constexpr int kScaleChunks = sizeof(Piece<Format>::scales) / sizeof(uint4);
  static constexpr int kTokensPerCopy = kWarpSize / kChunksPerToken;
  static_assert(TILES * kScaleChunks <= kWarpSize, "one copy takes the scales of all tiles");

 public:
  DEVICE Loader(Stage* ring, const Problem& problem, const Work& work, int first_piece)
      : tile_bytes_(problem.pieces * sizeof(Piece<Format>)),
        token_bytes_(problem.pieces * sizeof(ring->x[0])),
        tiles_(work.tiles) {
    const int lane = lane_index();
    const auto* piece =
        problem.weights + uint64(work.first_stored_tile()) * problem.pieces + first_piece;
    codes_ = {&piece->codes[lane], &ring->weights[0].codes[lane]};

    const int tile = lane / kScaleChunks,
              scale = lane % kScaleChunks * 16 / sizeof(piece->scales[0]);
    scales_ = {&piece[tile * problem.pieces].scales[scale], &ring->weights[tile].scales[scale]};
    has_scales_ = tile < work.tiles;

    const int token = lane / kChunksPerToken, chunk = lane % kChunksPerToken;
    const uint64 row = uint64(work.first_token + token) * problem.pieces + first_piece;
    x_ = {problem.x + row * kPieceColumns + chunk * 8, ring->chunk(token, chunk)};
    // Four tokens on, the swizzle differs.
    odd_x_target_ = shared_address(ring->chunk(token + kTokensPerCopy, chunk));
    tokens_left_ = work.tokens - token;
  }

  DEVICE void load_weights(int slot) {
    const uint32 stage = slot * sizeof(Stage);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      copy_async(codes_.target + stage + tile * sizeof(Piece<Format>),
                 codes_.source + tile * tile_bytes_, tile == 0 || tile < tiles_);
    }
    copy_async(scales_.target + stage, scales_.source, has_scales_);
    codes_.source += kSlices * sizeof(Piece<Format>);
    scales_.source += kSlices * sizeof(Piece<Format>);
  }

  DEVICE void load_activations(int slot) {
#pragma unroll
    for (int token = 0; token < TOKENS; token += kTokensPerCopy) {
      const uint32 target = (token % 8 ? odd_x_target_ : x_.target) + token / 8 * 8 * 128;
      copy_async(target + slot * sizeof(Stage), x_.source + token * token_bytes_,
                 token < tokens_left_);
    }
    x_.source += kSlices * kChunksPerToken * sizeof(uint4);
  }

 private:
  struct Route {
    const uint8* source;
    uint32 target;

    Route() = default;
    DEVICE Route(const void* global, const void* shared)
        : source(static_cast<const uint8*>(global)), target(shared_address(shared)) {
      pin(source), pin(target);
    }
  } codes_, scales_, x_;
  const uint32 tile_bytes_, token_bytes_;
  const int tiles_;
  uint32 odd_x_target_;
  int tokens_left_;
  bool has_scales_;
};

// A stage in registers, so that its slot can be refilled before the arithmetic starts.
struct Operands {
  LaneWeights<Format> weights[TILES];
  uint32 x[kTokenGroups][kStepsPerPiece][2];

  DEVICE Operands(Stage& stage) {
    const int lane = lane_index();
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) weights[tile] = stage.weights[tile].share_of(lane);
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      const int token = (group * 8 + lane % 8) % TOKENS;
      load_matrices(x[group][0], stage.chunk(token, lane / 8));
      load_matrices(x[group][2], stage.chunk(token, lane / 8 + 4));
    }
  }

  DEVICE void multiply(float (&sums)[TILES][kTokenGroups][4]) const {
#pragma unroll
    for (int step = 0; step < kStepsPerPiece; ++step) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        uint32 a[4];
        weights[tile].decode<Activation>(step, a);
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
  const Work work(problem);
  if (work.tokens <= 0) return;
  const int warp = warp_index();
  const int first_piece = work.rank * K_SLICES + warp;
  Stage* ring = shared.rings[warp];
  Loader loader(ring, problem, work, first_piece);

  // The weights do not depend on the previous kernel, so they load while it still runs.
#pragma unroll
  for (int slot = 0; slot < STAGES; ++slot) {
    if (first_piece + slot * kSlices < problem.pieces) loader.load_weights(slot);
  }
  BlockEpilogue epilogue(problem, work, warp);
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll
  for (int slot = 0; slot < STAGES; ++slot) {
    if (first_piece + slot * kSlices < problem.pieces) loader.load_activations(slot);
    commit_copies();
  }
  epilogue.load_bias();

  float sums[TILES][kTokenGroups][4] = {};
  int slot = 0;
#pragma unroll 1
  for (int piece = first_piece; piece < problem.pieces; piece += kSlices) {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    const Operands operands(ring[slot]);
    __syncwarp();
    if (piece + STAGES * kSlices < problem.pieces) {
      loader.load_weights(slot);
      loader.load_activations(slot);
    }
    commit_copies();
    operands.multiply(sums);
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }
  epilogue.finish(sums, 0, warp, shared.inbox);
}
