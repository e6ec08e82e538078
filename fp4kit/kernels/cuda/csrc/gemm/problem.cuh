// What a GEMM is asked to compute, and which part of it falls to this block.
//
// y [M, N] = x [M, K] * weights [N, K]^T * multipliers [N] + bias [N]
//
// PARTS:    that many weights multiply the same x, and their results lie side by side in y.
// GATED:    each output joins a gate row and an up row. They alternate in a single weight, or are
//           the same row of two parts.
// GROUPED:  the weights are those of several experts, one under the other. The tokens are sorted
//           by expert, and a table tells each token block which are its own.
// NORMED:   x is the residual stream, weighted but not yet normalized: see residual.cuh.
// SCALED:   each token has a multiplier too. That is W4A4, where x is bf16 and y is an OUTPUT.
// ROTATION: each block of that many features of x is rotated first. mma_gemm.cu alone does that.
// RESIDUAL: y is not stored, but added to that stream.
// ADAPTED:  parts have LoRAs. x has been through their first matrices, and the epilogue applies
//           the second.
//
// grid.x: the SPLIT_K blocks of a cluster, times a band of token blocks.
// grid.y: row blocks.
// grid.z: bands. Blocks that run together then share both their tokens and their weights in L2.
#pragma once

#include "common/gate.cuh"
#include "common/residual.cuh"
#include "common/vector.cuh"
#include "gemm/dequantize.cuh"
#include "moe/routing.cuh"

using Format = FORMAT;
using Activation = ACTIVATION;
using Output = OUTPUT;

constexpr int kTokenGroups = ceil_div(TOKENS, 8);  // a multiply takes tokens eight at a time

// With a gate and an up part, a block loads as many tiles of the one as of the other.
constexpr bool kPaired = GATED && PARTS == 2;
constexpr int kWays = kPaired ? 2 : 1;
constexpr int kTilesPerWay = TILES / kWays;
static_assert(TILES % kWays == 0);

struct Adapter {
  Vector up;  // [N, rank]
  int rank, first_rank;
};

struct Problem {
  const uint16* x;  // K is padded to whole pieces
  uint16* y;
  const Assignment* table;
  struct Part {
    const Piece<Format>* weights;
    const float* multipliers;
    const uint16* bias;  // may be null
    Adapter adapter;
  } parts[PARTS];
  const float* token_data;  // squares if NORMED, multipliers if SCALED
  const float* rotation;
  const float* reduced;  // [M, ranks]
  Residual residual;
  struct Share {
    int rows, first_column;  // the part's, in y
    int blocks, first_block;
  } shares[PARTS];
  int tokens;             // M
  int width;              // N, over all parts
  int pieces;             // along K
  int stages, in_flight;  // of wgmma_gemm's ring
  int lead;               // stages left to request when the next kernel may start
  int ranks;              // of all the adapters
  float epsilon;
  Gate gate;
};

struct Work {
  int rank;  // in the cluster
  int part, rows;
  int first_token, tokens;
  int first_tile, tiles;  // of each way
  int tiles_before;       // those of the experts before this block's
  bool reads_weights_alone;

  DEVICE Work(const Problem& problem) {
    rank = blockIdx.x % SPLIT_K;
    part = 0;
#pragma unroll
    for (int i = 1; i < PARTS / kWays; ++i) part += blockIdx.y >= problem.shares[i].first_block;
    const Problem::Share& share = problem.shares[part];
    rows = share.rows;
    // Tiles are dealt as evenly as can be: a block gets kTilesPerWay of them at most.
    const uint32 all_tiles = ceil_div(rows, kTileRows), block = blockIdx.y - share.first_block;
    first_tile = block * all_tiles / share.blocks;
    tiles = (block + 1) * all_tiles / share.blocks - first_tile;

    const int token_block = blockIdx.z * (gridDim.x / SPLIT_K) + blockIdx.x / SPLIT_K;
    if constexpr (GROUPED) {
      // Even the choice of weights comes from an earlier kernel, so nothing can load early.
      wait_for_previous_kernel();
      const Assignment assignment = problem.table[token_block];
      first_token = assignment.first_token, tokens = assignment.tokens;
      tiles_before = assignment.expert * all_tiles;
      reads_weights_alone = tokens < TOKENS;
    } else {
      first_token = token_block * TOKENS, tokens = min(problem.tokens - first_token, TOKENS);
      tiles_before = 0;
      reads_weights_alone = problem.tokens <= TOKENS;
    }
  }

  DEVICE int first_stored_tile() const { return tiles_before + first_tile; }
};

// Where one of the eight row pairs of a multiplied tile comes from. If paired, the tile is half a
// tile of gates over the same half of ups, so that a warp ends up with both.
struct Origin {
  int way, tile, pair;

  DEVICE Origin(int multiplied_tile, int multiplied_pair)
      : way(kPaired ? multiplied_pair / 4 : 0),
        tile(multiplied_tile / kWays),
        pair(kPaired ? multiplied_tile % 2 * 4 + multiplied_pair % 4 : multiplied_pair) {}

  // Its tile's place in a stage.
  DEVICE int slot() const { return way * kTilesPerWay + tile; }
};
