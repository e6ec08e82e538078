// A lane's part in filling its warp's ring in mma_gemm.cu. Each load moves on by kStride pieces.
// Rows and tokens past the end are not loaded: their sums are garbage that is never stored.
#pragma once

#include "gemm/work.cuh"

struct Route {
  const uint8* source;
  uint32 target;

  Route() = default;
  DEVICE Route(const void* global, const void* shared)
      : source(static_cast<const uint8*>(global)), target(shared_address(shared)) {
    pin(source), pin(target);
  }
};

// In bytes, from the gates' weights to the ups'.
DEVICE long long way_distance(const Problem& problem) {
  return uint64(problem.parts[kWays - 1].weights) - uint64(problem.parts[0].weights);
}

template <class Format, int kStride>
class WeightLoader {
  static constexpr int kCodeBytes = sizeof(Piece<Format>::codes);
  static constexpr int kBytesPerCopy = kWarpSize * sizeof(uint4);
  static constexpr int kScaleChunks = (sizeof(Piece<Format>) - kCodeBytes) / sizeof(uint4);
  static_assert(TILES * kScaleChunks <= kWarpSize, "one copy takes the scales of all tiles");

 public:
  DEVICE WeightLoader(Piece<Format>* stage, const Problem& problem, const Work& work,
                      int first_piece)
      : tile_bytes_(problem.pieces * sizeof(Piece<Format>)),
        way_distance_(way_distance(problem)),
        tiles_(work.tiles) {
    const int lane = lane_index();
    const Piece<Format>* piece = problem.parts[work.part].weights +
                                 uint64(work.first_stored_tile()) * problem.pieces + first_piece;
    codes_ = {&piece->codes[lane], &stage->codes[lane]};

    if constexpr (kScaleChunks > 0) {
      const int slot = lane / kScaleChunks,
                scale = lane % kScaleChunks * 16 / sizeof(piece->scales[0]);
      scales_ = {&piece->scales[scale], &stage[slot].scales[scale]};
      scales_.source += distance(slot);
      has_scales_ = slot < TILES && slot % kTilesPerWay < work.tiles;
    }
  }

  DEVICE void load(uint32 stage_offset) {
#pragma unroll
    for (int slot = 0; slot < TILES; ++slot) {
#pragma unroll
      for (int byte = 0; byte < kCodeBytes; byte += kBytesPerCopy) {
        copy_async(codes_.target + stage_offset + slot * sizeof(Piece<Format>) + byte,
                   codes_.source + distance(slot) + byte,
                   slot % kTilesPerWay == 0 || slot % kTilesPerWay < tiles_);
      }
    }
    codes_.source += kStride * sizeof(Piece<Format>);
    if constexpr (kScaleChunks > 0) {
      copy_async(scales_.target + stage_offset, scales_.source, has_scales_);
      scales_.source += kStride * sizeof(Piece<Format>);
    }
  }

 private:
  DEVICE long long distance(int slot) const {
    return slot / kTilesPerWay * way_distance_ + slot % kTilesPerWay * tile_bytes_;
  }

  Route codes_, scales_;
  const uint32 tile_bytes_;
  const long long way_distance_;
  const int tiles_;
  bool has_scales_;
};

constexpr int kRowsPerCopy = kWarpSize / kChunksPerRow;

template <int kStride>
class WeightLoader<Dense, kStride> {
 public:
  DEVICE WeightLoader(Piece<Dense>* stage, const Problem& problem, const Work& work,
                      int first_piece)
      : row_bytes_(problem.pieces * sizeof(stage->rows[0])), way_distance_(way_distance(problem)) {
    const int row = lane_index() / kChunksPerRow, chunk = lane_index() % kChunksPerRow;
    const uint64 first_row = work.first_tile * kTileRows;
    const auto* matrix = reinterpret_cast<const uint4*>(problem.parts[work.part].weights);
    route_ = {matrix + ((first_row + row) * problem.pieces + first_piece) * kChunksPerRow + chunk,
              stage->chunk(row, chunk)};
    rows_left_ = min(work.tiles * kTileRows, work.rows - int(first_row)) - row;
  }

  DEVICE void load(uint32 stage_offset) {
#pragma unroll
    for (int row = 0; row < TILES * kTileRows; row += kRowsPerCopy) {
      const int way = row / (kTilesPerWay * kTileRows), stored = row % (kTilesPerWay * kTileRows);
      const uint32 swizzle = row % kTileRows / 2 * sizeof(uint4);
      copy_async((route_.target ^ swizzle) + stage_offset + row * kChunksPerRow * sizeof(uint4),
                 route_.source + way * way_distance_ + stored * row_bytes_, stored < rows_left_);
    }
    route_.source += kStride * kChunksPerRow * sizeof(uint4);
  }

 private:
  Route route_;
  const uint32 row_bytes_;
  const long long way_distance_;
  int rows_left_;
};

// 128 bytes of each of the block's tokens. cp.async is slower where a row straddles two lines.
struct alignas(128) Tokens {
  uint4 rows[TOKENS][kChunksPerRow];

  // Swizzled, so that a column of chunks spans all banks.
  DEVICE uint4* chunk(int token, int index) { return &rows[token][index ^ (token % 8)]; }
};

template <int kStride>
class TokenLoader {
 public:
  DEVICE TokenLoader(Tokens& stage, const Problem& problem, const Work& work, int first_piece)
      : token_bytes_(problem.pieces * sizeof(stage.rows[0])) {
    const int token = lane_index() / kChunksPerRow, chunk = lane_index() % kChunksPerRow;
    const uint64 row = uint64(work.first_token + token) * problem.pieces + first_piece;
    route_ = {problem.x + row * kPieceColumns + chunk * 8, stage.chunk(token, chunk)};
    // Four tokens on, the swizzle differs.
    odd_target_ = shared_address(stage.chunk(token + kRowsPerCopy, chunk));
    tokens_left_ = work.tokens - token;
  }

  DEVICE void load(uint32 stage_offset) {
#pragma unroll
    for (int token = 0; token < TOKENS; token += kRowsPerCopy) {
      const uint32 target = (token % 8 ? odd_target_ : route_.target) + token / 8 * 8 * 128;
      copy_async(target + stage_offset, route_.source + token * token_bytes_, token < tokens_left_);
    }
    route_.source += kStride * kChunksPerRow * sizeof(uint4);
  }

 private:
  Route route_;
  const uint32 token_bytes_;
  uint32 odd_target_;
  int tokens_left_;
};
