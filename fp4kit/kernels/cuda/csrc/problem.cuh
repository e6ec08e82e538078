// What a GEMM is asked to compute, and which part of it falls to this block.
//
// y [M, N] = x [M, K] * weights [N, K]^T * multipliers [N] + bias [N]
//
// grid.x: the SPLIT_K blocks of a cluster, times a band of token blocks.
// grid.y: row blocks.
// grid.z: bands. Blocks that run together then share both their tokens and their weights in L2.
#pragma once

#include "decode.cuh"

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
  int tokens;  // M
  int rows;    // N
  int pieces;  // along K
  int stages;  // of wgmma_gemm's ring
};

struct Work {
  int rank;  // in the cluster
  int first_token, tokens;
  int first_tile, tiles;
  bool reads_weights_alone;

  // Tiles are dealt as evenly as can be: a block gets TILES of them at most.
  DEVICE Work(const Problem& problem) {
    rank = blockIdx.x % SPLIT_K;
    first_token = (blockIdx.z * (gridDim.x / SPLIT_K) + blockIdx.x / SPLIT_K) * TOKENS;
    tokens = min(problem.tokens - first_token, TOKENS);
    const uint32 all_tiles = ceil_div(problem.rows, kTileRows);
    first_tile = blockIdx.y * all_tiles / gridDim.y;
    tiles = (blockIdx.y + 1) * all_tiles / gridDim.y - first_tile;
    reads_weights_alone = problem.tokens <= TOKENS;
  }
};
