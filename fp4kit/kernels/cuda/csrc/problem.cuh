// What a GEMM is asked to compute, and which part of it falls to this block.
//
// y [M, N] = x [M, K] * weights [N, K]^T * multipliers [N] + bias [N]
//
// If GROUPED, the weights are those of several experts, one under the other. The tokens are sorted
// by expert, and a table tells each token block which are its own.
//
// grid.x: the SPLIT_K blocks of a cluster, times a band of token blocks.
// grid.y: row blocks.
// grid.z: bands. Blocks that run together then share both their tokens and their weights in L2.
#pragma once

#include "decode.cuh"
#include "routing.cuh"

using Format = FORMAT;
using Activation = ACTIVATION;

constexpr int kTokenGroups = ceil_div(TOKENS, 8);  // a multiply takes tokens eight at a time

// Mirrored by Problem in gemm.py.
struct Problem {
  const uint16* x;  // K is padded to whole pieces
  const Piece<Format>* weights;
  const float* multipliers;
  const uint16* bias;  // may be null
  uint16* y;
  const Assignment* table;
  int tokens;  // M
  int rows;    // N
  int pieces;  // along K
  int stages;  // of wgmma_gemm's ring
  struct {
    float sharpness, limit, shift;
  } gate;
};

struct Work {
  int rank;  // in the cluster
  int first_token, tokens;
  int first_tile, tiles;
  int tiles_before;  // those of the experts before this block's
  bool reads_weights_alone;

  DEVICE Work(const Problem& problem) {
    rank = blockIdx.x % SPLIT_K;
    // Tiles are dealt as evenly as can be: a block gets TILES of them at most.
    const uint32 all_tiles = ceil_div(problem.rows, kTileRows);
    first_tile = blockIdx.y * all_tiles / gridDim.y;
    tiles = (blockIdx.y + 1) * all_tiles / gridDim.y - first_tile;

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
